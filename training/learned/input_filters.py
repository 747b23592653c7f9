"""Which terms and contexts a fit may use on a log."""

import numpy as np

from explorank.models.keys import NO_CATEGORY
from explorank.models.learned.contexts import CLOCK_CONTEXTS, POPULARITY_CONTEXTS, STREAM_CONTEXTS
from explorank.models.learned.population_terms import TRANSITION_TERMS
from explorank.models.learned.repeat_terms import CLOCK_TERMS
from explorank.models.learned.terms import POPULARITY_TERMS, STREAM_TERMS, TERM_NAMES, TERMS_WITH_EMBEDDINGS
from explorank.training.estimators.interface import Training
from explorank.training.learned.encoded_log import EncodedLog
from explorank.training.learned.first_occurrence import detect_first_occurrence_bias, has_overdispersed_counts

# The terms and contexts that depend on other users' choices.
POPULATION_INPUTS = frozenset([*TERMS_WITH_EMBEDDINGS, *STREAM_TERMS, *STREAM_CONTEXTS])

_MIN_EVENTS_FOR_TRANSITIONS = 1000  # in a shorter log, an item's transitions are mostly the user's own

# Variants of other terms, from which so short a log cannot distinguish them.
_VARIANT_TERMS = (
    "like_last",
    "affinity_last",
    "rank_gap_history:0",
    "frequency_latest",
    "frequency_by_basket_long",
    "category_like_latest",
    "category_frequency_latest",
    "category_frequency_by_basket",
    "category_off_period",
)

_RATING_TERMS = ("own_rating", "near_liked", "affinity_liked", "taste_of_liked", "accompanies_liked")
# Where no user repeats a choice, `tried` says all that these do.
_REPEAT_TERMS = (
    "is_last",
    "is_best",
    "times_chosen",
    "chosen_lately",
    "own_rating",
    "frequency",
    "frequency_recent",
    "frequency_long",
    "frequency_latest",
    "frequency_by_basket",
    "frequency_by_basket_long",
    "baskets_since",
    "baskets_since_first",
    "in_basket",
    "time_since",
    "time_since_squared",
    "off_period",
    "repeat_rate",
    "repeat_rate_if_tried",
    "count_if_tried",
)


def list_unusable_inputs(training: Training, encoded_log: EncodedLog, *, has_clock: bool) -> set[str]:
    """Return the inputs that the log cannot inform, or that would fit its first-occurrence bias."""
    log = training.log
    unusable = {*POPULARITY_TERMS, *POPULARITY_CONTEXTS}
    if len(log) < _MIN_EVENTS_FOR_TRANSITIONS:
        unusable.update(TRANSITION_TERMS, _VARIANT_TERMS)
    if not has_clock:
        unusable.update(CLOCK_TERMS, CLOCK_CONTEXTS, [name for name in TERM_NAMES if "_by_basket" in name])
    if training.census.rating_summary is None:
        unusable.update(_RATING_TERMS, [name for name in TERM_NAMES if name.endswith("_best")])
    if log.explored[training.events].all():
        unusable.update(_REPEAT_TERMS)
    if np.all(encoded_log.catalogue.categories == NO_CATEGORY) and "category" not in log.extra_columns:
        unusable.update(name for name in TERM_NAMES if name.startswith("category_"))
    unusable.add("count_if_large")
    if detect_first_occurrence_bias(training.trials):
        unusable.update(POPULATION_INPUTS)
        if has_overdispersed_counts(training.trials):
            # This term separates very popular items, and barely separates a count of 0 from a count of 1.
            unusable.remove("count_if_large")
    return unusable
