"""Selects the candidates of a ranking."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from explorank.data.catalogue import Catalogue
from explorank.data.item_table import ItemSelection
from explorank.data.records import ITEM_PREFIX, Item
from explorank.models.arrays import Mask
from explorank.models.candidates import find_member_rows
from explorank.models.errors import InputError
from explorank.models.keys import KeySet
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.features import FeatureSchema, ItemInput, build_unknown_item_error
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.threads import run_in_thread

_MAX_MARKETS_IN_ERROR = 10
_MANY_INLINE_ITEMS = 5000


@dataclass(slots=True)
class CandidateSet:
    """The candidates, in an order that does not depend on their order in the request."""

    selection: ItemSelection
    inline_items: Sequence[Item] = ()  # one for each table row, if any candidate was given inline
    skipped_ids: Sequence[str] = ()  # requested, but not in the catalogue

    def keep_items(self, is_kept: Mask) -> None:
        """Remove the candidates for which `is_kept` is false."""
        self.selection = self.selection._replace(rows=self.selection.rows.compress(is_kept))

    def exclude_keys(self, keys: KeySet) -> None:
        """Remove the candidates that have one of `keys`."""
        table, rows, _ = self.selection
        if len(indices := find_member_rows(table, rows, keys)):
            self.selection = self.selection._replace(rows=np.delete(rows, indices))


def select_candidates(
    shared_state: SharedStateCache,
    active_model: ActiveModel,
    *,
    requested: Sequence[str | ItemInput] | None,
    market: str | None,
) -> CandidateSet:
    """Return the `requested` candidates or, if that is None, the available items of `market`."""
    catalogue = shared_state.catalogue
    if requested is None:
        _validate_market(catalogue, market)
        return CandidateSet(catalogue.select_rows(catalogue.get_available_rows(market)))
    if (rows := catalogue.find_item_rows(requested)) is not None:
        rows.sort()
        if (rows[1:] != rows[:-1]).all():
            return CandidateSet(catalogue.select_rows(rows))

    item_ids = [candidate for candidate in requested if isinstance(candidate, str)]
    if len(item_ids) == len(requested):
        item_ids = list(dict.fromkeys(item_ids))
        rows = catalogue.find_current_rows(item_ids)
        skipped_ids = [item_ids[index] for index in (rows < 0).nonzero()[0].tolist()]
        candidate_set = CandidateSet(catalogue.select_rows(np.sort(rows[rows >= 0])), skipped_ids=skipped_ids)
    else:
        candidate_set = _select_inline_candidates(shared_state, active_model, requested)
    if not len(candidate_set.selection.rows):
        raise build_unknown_item_error(candidate_set.skipped_ids[0]).with_parent_field("candidates[0]")
    return candidate_set


def _validate_market(catalogue: Catalogue, market: str | None) -> None:
    markets = catalogue.list_markets()
    if market is None and len(markets) > 1:
        problem = "the catalogue has several markets"
    elif market is not None and markets and not catalogue.has_market(market):
        problem = f"no item is in the market {market!r}"
    else:
        return
    names = ", ".join(map(repr, markets[:_MAX_MARKETS_IN_ERROR]))
    if len(markets) > _MAX_MARKETS_IN_ERROR:
        names += ", …"
    raise InputError(f"{problem}; pass `candidates`, or set `market` to one of {names}", "market")


def _select_inline_candidates(
    shared_state: SharedStateCache, active_model: ActiveModel, requested: Sequence[str | ItemInput]
) -> CandidateSet:
    catalogue = shared_state.catalogue
    schema = FeatureSchema.for_model(shared_state, active_model)
    items, skipped = run_in_thread(
        len(requested) > _MANY_INLINE_ITEMS, lambda: _build_inline_items(requested, catalogue, schema)
    )
    # A candidate that overrides some fields of a deleted item is stale. Any other incomplete one is invalid.
    errors = {ITEM_PREFIX + item_id: error for item_id, error in skipped.items() if error}
    last_versions = shared_state.store.read_deleted_versions(list(errors))
    for error, last_version in zip(errors.values(), last_versions, strict=True):
        if not last_version:
            raise error
    versions = catalogue.get_versions([item.item_id for item in items])
    return CandidateSet(catalogue.resolve_inline_items(items, versions), items, list(skipped))


def _build_inline_items(
    requested: Sequence[str | ItemInput], catalogue: Catalogue, schema: FeatureSchema
) -> tuple[list[Item], dict[str, InputError | None]]:
    """Return the candidates' records sorted by id, and the ids that lack an item and a complete description.

    An id with an incomplete description maps to its error. A description takes precedence over a plain id.
    """
    described: dict[str, Item] = {}
    known_ids = set()
    skipped: dict[str, InputError | None] = {}
    encoder = schema.create_encoder()
    for index, candidate in enumerate(requested):
        item = ItemInput(candidate) if isinstance(candidate, str) else candidate
        item_id = item.item_id
        in_catalogue = item_id in catalogue
        is_incomplete = not in_catalogue and isinstance(candidate, str)
        completeness_error = None
        try:
            if not is_incomplete:
                schema.validate_item(item, require_all=not in_catalogue)
        except InputError as error:
            completeness_error = error.with_parent_field(f"candidates[{index}]")
            if in_catalogue:
                raise completeness_error from None
            is_incomplete = True
        if is_incomplete:
            skipped[item_id] = skipped.get(item_id) or (None if item.has_only_id() else completeness_error)
            continue
        known_ids.add(item_id)
        if not item.has_only_id():
            record = encoder.build_record(item)
            if described.setdefault(item_id, record) != record:
                raise InputError(
                    f"{item_id!r} is listed twice with different fields; expected one description",
                    f"candidates[{index}]",
                )
    items = [described.get(item_id) or Item(item_id) for item_id in sorted(known_ids)]
    return items, {item_id: error for item_id, error in skipped.items() if error or item_id not in known_ids}
