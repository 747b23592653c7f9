"""Statistics over all users that models depend on: the rating summary, and item popularity."""

import time
from collections import deque
from dataclasses import asdict
from itertools import batched
from typing import NamedTuple

import numpy as np

from explorank.data.catalogue import Catalogue
from explorank.data.constant_ratings import find_constant_rating
from explorank.data.history import decode_choices
from explorank.data.records import RATINGS_DOCUMENT, Event
from explorank.models.defaults import DEFAULT_RATING_RANGE, summarise_ratings
from explorank.models.learned.popularity import get_count_cutoff, recount_popularity
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.registry import rederive_models, store_popularity
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.threads import run_in_thread
from explorank.service.stores.interface import Store
from explorank.service.stores.scans import LOG_PAGE_SIZE, iter_log_pages

MIN_SUMMARY_RATINGS = 100
_MIN_SUMMARY_USERS = 10

_MAX_SAMPLED_CHOICES = 200_000
_MAX_SAMPLED_EVENTS_PER_USER = 1000
_USER_BATCH_SIZE = 200

# The change in a log popularity count that is ignored, if all choices were counted or only a sample.
_EXACT_TOLERANCE = 1e-6
_SAMPLED_TOLERANCE = 0.05


class _ChoiceSample(NamedTuple):
    """The latest choices of some users, each of whom represents `weight` users."""

    histories: list[list[Event]]
    weight: float


def update_rating_summary(service: Service, shared_state: SharedStateCache) -> None:
    """Summarise the ratings of a sample of users, and derive the models that depend on them again."""
    rating_count = service.store.increment_rating_count(0)
    ratings: list[float] = []
    markets = []
    user_count = 0
    for history in _sample_choices(service.store).histories:
        rated = [choice for choice in history if choice.rating is not None]
        user_count += bool(rated)
        ratings += [choice.rating or 0 for choice in rated]
        markets += [_get_single_market(shared_state.catalogue, choice) for choice in rated]
    values = np.array(ratings, np.float64)
    summary = None
    if len(ratings) >= MIN_SUMMARY_RATINGS and user_count >= _MIN_SUMMARY_USERS:
        summary = run_in_thread(True, lambda: summarise_ratings(values, markets))
    low, high = DEFAULT_RATING_RANGE
    previous_summary = shared_state.values.get(RATINGS_DOCUMENT, {}).get("summary")
    statistics = {
        "count": rating_count,
        "summary": asdict(summary) if summary else previous_summary,
        "in_assumed_range": bool(summary) and low <= min(ratings) and max(ratings) <= high,
        "constant_rating": find_constant_rating(values, user_count),
    }
    shared_state.publish_value(RATINGS_DOCUMENT, statistics)
    rederive_models(shared_state, from_ratings=True)


def update_popularity(service: Service, shared_state: SharedStateCache, active_model: ActiveModel) -> None:
    """Count a `learned` model's popularity up to the start of the current period.

    Every run starts from the counts in the model file, so that late and deleted choices are accounted for.
    """
    initial = active_model.record.file["learned"]["popularity"]
    sample = _sample_choices(service.store)
    choices = [choice for history in sample.histories for choice in history]
    item_ids = [choice.item_id for choice in choices]
    times = np.array([choice.time / 1e6 for choice in choices])
    cutoff = get_count_cutoff(initial, time.time())
    popularity = run_in_thread(
        True, lambda: recount_popularity(initial, item_ids, times, cutoff, sample.weight)
    )
    tolerance = _EXACT_TOLERANCE if sample.weight == 1 else _SAMPLED_TOLERANCE
    store_popularity(shared_state, active_model, popularity, tolerance)


def _sample_choices(store: Store) -> _ChoiceSample:
    """Read the latest choices of all users or, in a large store, of an unbiased sample of users."""
    histories: list[list[Event]] = []
    choice_count = 0
    event_count = 0
    for page in store.scan_users():
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            if choice_count >= _MAX_SAMPLED_CHOICES:
                return _ChoiceSample(histories, max(store.increment_rating_count(0) / event_count, 1))
            first_pages = store.read_log_pages(user_ids, 0, LOG_PAGE_SIZE)
            for user_id, first_page in zip(user_ids, first_pages, strict=True):
                latest_records: deque[bytes] = deque(maxlen=_MAX_SAMPLED_EVENTS_PER_USER)
                for records in iter_log_pages(store, user_id, first_page):
                    latest_records += records
                    event_count += len(records)
                histories.append(decode_choices(latest_records))
                choice_count += len(histories[-1])
            time.sleep(0.001)  # yields to requests
    return _ChoiceSample(histories, 1)


def _get_single_market(catalogue: Catalogue, choice: Event) -> str:
    """Return the market of the chosen item, or "" unless it has exactly one."""
    markets = choice.markets or catalogue.get_markets(choice.item_id)
    return markets[0] if len(markets) == 1 else ""
