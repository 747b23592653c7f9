"""Stored model versions: assembling one from its documents, and deriving the values that a file omits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from explorank.data.catalogue import Catalogue
from explorank.data.constant_ratings import summarise_constant_rating
from explorank.data.item_table import LABEL_VALUE_WEIGHT, ItemTable, TableEncoder, compute_cell_budget
from explorank.data.records import LABELS_DOCUMENT, RATING_RANGE_DOCUMENT, RATINGS_DOCUMENT, ModelVersion
from explorank.models.arrays import Ints
from explorank.models.defaults import DEFAULT_RATING_RANGE, RatingSummary, complete, needs_ratings
from explorank.models.labels import CATEGORY_LABEL, ITEM_ID_LABEL, list_hashed_features, parse_label_feature
from explorank.models.learned.popularity import apply_popularity_updates
from explorank.models.learners import get_learner_type
from explorank.models.model import Model, needs_features
from explorank.models.model_file import MAX_FEATURES, ModelFile

_MAX_SAMPLED_FEATURE_VALUES = 5_000_000
_CATALOGUE_FIELDS = ("features", "feature_scale", "feature_mean", "length_scale")


def assemble_model_version(parts: Sequence[ModelVersion]) -> ModelVersion:
    """Return the last of `parts` as a complete version. The others are the records in its `builds_on`."""
    base, *updates = parts
    if not updates:
        return base
    values = apply_popularity_updates(base.values, [update.values for update in updates])
    return replace(updates[-1], file=base.file, values=values, builds_on=())


def select_model_columns(value_counts: Ints, item_count: int, *, allow_empty: bool = False) -> Ints:
    """Return the features of a model that takes them from the catalogue, given the items that have each.

    A model computes with items × features values. If the items lack nearly all of those, the rarest features
    are omitted. Features with equal counts are kept or omitted together.
    """
    counts, feature_counts = np.unique(value_counts[value_counts > 0], return_counts=True)
    counts = counts[::-1]
    feature_counts = feature_counts[::-1]
    fits = item_count * feature_counts.cumsum() <= compute_cell_budget((counts * feature_counts).cumsum())
    fits[:1] |= not allow_empty
    return np.flatnonzero(value_counts >= counts[fits].min(initial=item_count + 1))


@dataclass(frozen=True)
class DerivationInputs:
    """A snapshot of the data from which a service derives the values that a model file omits."""

    table: ItemTable
    rows: Ints
    value_counts: Ints  # of each feature in `rows`
    feature_names: Sequence[str]
    label_names: Sequence[str]
    rating_range: Sequence[float] | None
    ratings: RatingSummary | None
    catalogue_state: tuple[str, int]  # the generation and the version

    @classmethod
    def from_state(
        cls, catalogue: Catalogue, feature_names: Sequence[str], values: Mapping[str, Any]
    ) -> Self:
        """Take the snapshot. `values` has the decoded value documents by name."""
        statistics = values.get(RATINGS_DOCUMENT, {})
        # The default range applies until a rating contradicts it.
        default_range = list(DEFAULT_RATING_RANGE) if statistics.get("in_assumed_range") else None
        rating_range = values.get(RATING_RANGE_DOCUMENT, default_range)
        summary = statistics.get("summary")
        ratings = RatingSummary(**summary) if summary else None
        if (constant_rating := statistics.get("constant_rating")) is not None:
            rating_range = rating_range or list(DEFAULT_RATING_RANGE)
            ratings = summarise_constant_rating(constant_rating, rating_range)
        return cls(
            table=catalogue.table,
            rows=catalogue.get_available_rows(),
            value_counts=catalogue.count_feature_values(),
            feature_names=feature_names,
            label_names=values.get(LABELS_DOCUMENT, ()),
            rating_range=rating_range,
            ratings=ratings,
            catalogue_state=(catalogue.log.layout.generation, catalogue.log.layout.version),
        )

    @cached_property
    def label_features(self) -> list[str]:
        """The features that a derived model takes from labels, without those that nearly all items lack."""
        labels = self.table.labels.list_features(
            self.label_names, rows=self.rows, categories=self.table.categories
        )
        names: list[str] = []
        total_value_count = 0
        for value_count, features in sorted(labels, key=lambda label: -label[0]):
            cell_count = len(self.rows) * (len(names) + len(features))
            if cell_count <= compute_cell_budget(LABEL_VALUE_WEIGHT * (total_value_count + value_count)):
                names += features
                total_value_count += value_count
        return names

    def complete_model(self, file: ModelFile, scale_cache: dict[str, ModelFile] | None = None) -> Model:
        """Complete `file` from the ratings and from a sample of the available items.

        Calls that share `scale_cache` derive equal feature scales only once.
        """
        feature_columns = {name: column for column, name in enumerate(self.feature_names)}
        if named := file.get("features") or ():
            present = {name for name, column in feature_columns.items() if self.value_counts[column]}
            names = [name for name in named if name in present or parse_label_feature(name)]
        else:
            columns = select_model_columns(self.value_counts, len(self.rows))
            names = [self.feature_names[column] for column in columns.tolist()]
            if get_learner_type(file.get("learner")).uses_features:
                names = list(dict.fromkeys(names + self.label_features))[:MAX_FEATURES]
                labels = {feature and feature.label for feature in map(parse_label_feature, names)}
                if labels == {CATEGORY_LABEL}:  # the items of a category would share one posterior
                    names += list_hashed_features(ITEM_ID_LABEL)
        scale_cache = {} if scale_cache is None or not needs_features(file) else scale_cache
        key = repr([self.catalogue_state, names, *map(file.get, _CATALOGUE_FIELDS)])
        if key in scale_cache:
            return complete(self._add_rating_range(file) | scale_cache[key], ratings=self.ratings)
        step = 1 + len(self.rows) * max(len(names), len(named)) // _MAX_SAMPLED_FEATURE_VALUES
        features = TableEncoder(names, feature_columns).read_features(self.table, self.rows[::step])
        model = complete(self._add_rating_range(file), names, features, self.ratings)
        scale_cache[key] = {name: getattr(model, name) for name in _CATALOGUE_FIELDS}
        return model

    def complete_unscaled_model(self, file: ModelFile) -> Model:
        """Complete `file` from the ratings alone, as a placeholder until the catalogue has its features."""
        return complete(self._add_rating_range(file) | {"feature_scale": 1.0}, ratings=self.ratings)

    def _add_rating_range(self, file: ModelFile) -> ModelFile:
        if self.rating_range and needs_ratings(file):
            return {"rating_range": self.rating_range} | file
        return file
