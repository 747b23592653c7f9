"""A user's state under one model, computed from their log and cached until either changes."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from math import isqrt
from operator import attrgetter

from cachetools import TTLCache

from explorank.data.history import UserSignals, build_history, can_append_events, merge_choices
from explorank.data.records import TARGET_EVENT_DOCUMENT, Event, decode_events, estimate_feature_bytes
from explorank.data.signals import DISLIKE, get_target_event
from explorank.models.predictor import UserState
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.admission import estimate_history_bytes, reserve_memory
from explorank.service.engine.list_prefix import extend_sequence
from explorank.service.engine.shared_state import SharedStateCache, get_erasure_document_name
from explorank.service.engine.threads import run_in_thread
from explorank.service.stores.interface import Store, UserLog, advance_revision_token

LONG_LOG_LENGTH = 500  # a log with more events is processed on a thread

_CACHE_TTL_SECONDS = 300
_BYTES_PER_EVENT = 300
_BYTES_PER_USER = 2500


@dataclass(eq=False, slots=True)
class VersionedUserState:
    """A `UserState`, and the versions of the model, the log and the catalogue that it was computed from."""

    state: UserState
    active_model: ActiveModel
    revision_token: bytes
    events: Sequence[Event]  # the decoded log
    catalogue_version: int | None  # None if the state does not depend on the current catalogue
    rated_choices: Sequence[Event]  # that the posterior uses, in the order in which the ratings became known
    last_choice: Event | None
    features: str | None  # see `signals.encode_attributes`
    log_bytes: int
    target_version: int | None  # of the document that names the target event

    @property
    def version(self) -> int:
        """The length of the log."""
        return len(self.events)

    @property
    def memory_bytes(self) -> int:
        """The approximate memory use."""
        return _BYTES_PER_USER + _BYTES_PER_EVENT * self.version + self.log_bytes + self.state.nbytes

    @property
    def is_truncated(self) -> bool:
        """Whether the posterior omits the oldest ratings."""
        return self.state.first_rating_index > 0

    def is_current(self, shared_state: SharedStateCache, active_model: ActiveModel) -> bool:
        """Return whether `events` would give the same state now."""
        return (
            self.active_model is active_model
            and self.catalogue_version in (None, shared_state.catalogue_version)
            and self.target_version == shared_state.value_versions.get(TARGET_EVENT_DOCUMENT)
        )


class UserStateCache(TTLCache[tuple[str, str], VersionedUserState]):
    """User states by (user id, model name)."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        super().__init__(max_bytes, _CACHE_TTL_SECONDS, getsizeof=attrgetter("memory_bytes"))
        self._store = store

    def load_state(
        self,
        shared_state: SharedStateCache,
        user_id: str,
        active_model: ActiveModel,
        *,
        max_version: int = sys.maxsize,
    ) -> VersionedUserState:
        """Return the state after the user's first `max_version` events, by default after all.

        One round trip reads only the events that the cache lacks.
        """
        key = user_id, active_model.record.name
        try:
            cached = self[key]  # `get` would look the key up twice
        except KeyError:
            cached = None
        log = prefix = None
        if cached and cached.version <= max_version:
            log = self._store.read_log_if_changed(user_id, cached.revision_token, cached.version)
            log = log or UserLog(cached.revision_token, ())
            if advance_revision_token(cached.revision_token, log.records) == log.revision_token:
                prefix = cached
                if len(records := log.records[: max_version - cached.version]) < len(log.records):
                    log = UserLog(advance_revision_token(cached.revision_token, records), records)
                if not records and cached.is_current(shared_state, active_model):
                    return cached
        if log is None or prefix is None:
            (log,) = self._store.read_logs([user_id])
            if len(log.records) > max_version:  # the token of that version is unknown, so it cannot be cached
                return compute_user_state(shared_state, UserLog(b"", log.records[:max_version]), active_model)
        user = compute_user_state(
            shared_state, log, active_model, prefix=prefix, previous=cached.state if cached else None
        )
        if log.revision_token:
            with suppress(ValueError):  # the state is larger than the whole cache
                self[key] = user
        elif cached:
            self.pop(key, None)
        return user

    def evict_group(self, erasure_document: str | None) -> None:
        """Evict the users who share an erasure document, or all users if it is None."""
        for key in [key for key in self if erasure_document in (None, get_erasure_document_name(key[0]))]:
            self.pop(key, None)


def reserve_history_memory(
    active_model: ActiveModel, event_count: int, log_bytes: int
) -> AbstractContextManager[None]:
    """Return the memory reservation for computing on a log. A short log needs none."""
    if event_count <= LONG_LOG_LENGTH:
        return nullcontext()
    return reserve_memory(estimate_history_bytes(active_model.predictor, event_count) + 2 * log_bytes)


def compute_user_state(
    shared_state: SharedStateCache,
    log: UserLog,
    active_model: ActiveModel,
    *,
    prefix: VersionedUserState | None = None,
    previous: UserState | None = None,
) -> VersionedUserState:
    """Compute the state that follows from the events of `prefix`, if it is given, and then those of `log`.

    The state of `prefix` is extended if that is possible. The user's `previous` state only saves computation.
    """
    predictor = active_model.predictor
    event_count = len(log.records) + (prefix.version if prefix else 0)
    log_bytes = sum(map(len, log.records)) + (prefix.log_bytes if prefix else 0)
    is_long = event_count > LONG_LOG_LENGTH
    with reserve_history_memory(active_model, event_count, log_bytes):
        new_events = run_in_thread(len(log.records) > LONG_LOG_LENGTH, lambda: decode_events(log.records))
        events = extend_sequence(prefix.events, new_events) if prefix else new_events
        is_current = prefix and prefix.is_current(shared_state, active_model)
        base = prefix if prefix and is_current and _should_extend(prefix, new_events) else None
        choices = run_in_thread(is_long and not base, lambda: merge_choices(new_events if base else events))
        target_version = shared_state.value_versions.get(TARGET_EVENT_DOCUMENT)
        target_event = get_target_event(shared_state.values, active_model.model)
        if base and all(event.item_id and event.event_type != DISLIKE for event in new_events):
            signals = UserSignals(features=base.features, target_event=target_event)
        else:
            signals = UserSignals.from_events(events, target_event)
        # Read first: if the catalogue changes while old item versions load, the state is computed again.
        catalogue_version = shared_state.catalogue_version
        history, rated_choices, depends_on_catalogue = build_history(
            choices, shared_state.catalogue, shared_state.get_scaler(active_model), signals=signals
        )
        if base:
            is_slow = is_long and bool(base.state.posterior.prediction_cost or active_model.model.learned)
            state = run_in_thread(is_slow, partial(predictor.extend_user_state, base.state, history))
            dropped_count = state.first_rating_index - base.state.first_rating_index
            rated_choices = extend_sequence(base.rated_choices, rated_choices)
            depends_on_catalogue |= base.catalogue_version is not None
        else:
            state = run_in_thread(is_long, partial(predictor.build_user_state, history, previous))
            dropped_count = state.first_rating_index
    feature_bytes = [
        estimate_feature_bytes(each) for each in new_events if each.extra_features or each.labels
    ]
    return VersionedUserState(
        state=state,
        active_model=active_model,
        revision_token=log.revision_token,
        events=events,
        catalogue_version=catalogue_version if depends_on_catalogue else None,
        rated_choices=rated_choices[dropped_count:] if dropped_count else rated_choices,
        last_choice=choices[-1] if choices else base.last_choice if base else None,
        features=signals.features,
        log_bytes=log_bytes + sum(feature_bytes),
        target_version=target_version,
    )


def _should_extend(user: VersionedUserState, new_events: Sequence[Event]) -> bool:
    """Whether `user` can be extended, and `new_events` are few enough for that to be faster."""
    last_rated = user.rated_choices[-1] if user.rated_choices else None
    is_faster = len(new_events) <= isqrt(user.version)
    return is_faster and can_append_events(new_events, user.last_choice, last_rated)
