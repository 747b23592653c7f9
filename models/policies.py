"""Policies: which candidates are shown, and with which propensities.

To add a policy, subclass `Policy` and list it in `POLICIES`. Shapes: N candidates, D draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import isqrt
from typing import Literal, NamedTuple, Required, TypedDict, Unpack

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.candidates import Candidates
from explorank.models.errors import InputError
from explorank.models.keys import NO_CATEGORY
from explorank.models.population.snapshot import LONGEST_COUNT_ROW
from explorank.models.predictor import Prediction, UserState

type Seed = int | Sequence[int] | np.random.Generator | None
type OrderBy = Literal["score", "probability", "value"] | None

_NO_INDICES: Ints = np.empty(0, np.intp)
_MIN_SD = 1e-100
_AGE_WINDOW_LENGTH = 100_000  # choices
_AGE_OFFSET = 0.1
_PREFIX_GROWTH_FACTOR = 8
_MIN_SUBSAMPLED_RATIO = 2000  # of the number of values to `top_k`


class SlateOptions(TypedDict, total=False):
    """The constraints on a slate. `select_top_k` says how `user_key` breaks ties."""

    size: Required[int | None]  # None for all candidates
    seed: Seed
    user_key: int | None
    order_by: OrderBy
    max_per_category: int | None  # items without a category have no cap
    explore_slots: int  # the last positions of a greedy slate of `size` options, which are drawn
    prefix: Ints  # the options that begin the slate whatever their values; they must respect the cap


class Draws(NamedTuple):
    """Sequential draws without replacement, each in proportion to the weights of the eligible candidates."""

    log_weights: Floats  # (N,)
    last_draws: Ints  # (N,): the last draw for which each candidate was eligible, or -1
    log_totals: Floats  # (D,): the total weight of the candidates that were eligible for each draw


class Slate(NamedTuple):
    """The candidates to show, in order. The last D were drawn."""

    indices: Ints
    # The probability of each selection given the earlier ones, or None if it has no closed form.
    propensities: Floats | None
    draws: Draws | None = None

    @property
    def draw_count(self) -> int:
        """D, the number of options that were drawn with a known propensity."""
        return len(self.draws.log_totals) if self.draws else 0

    def estimate_inclusion_probabilities(self, candidate_count: int) -> Floats:
        """Return the probability that the policy shows each candidate, shape (N,).

        It is the sum of the draws' conditional distributions: exact for one draw, and otherwise unbiased.
        """
        if self.propensities is None:
            raise InputError("must have closed-form propensities, got 'thompson'", "policy")
        probabilities: Floats = np.zeros(candidate_count)
        if self.draws:
            log_weights, last_draws, log_totals = self.draws
            log_factors: Floats = np.logaddexp.accumulate(np.r_[-np.inf, -log_totals])
            probabilities = np.exp(log_weights + log_factors[last_draws + 1])
        probabilities[self.indices[: len(self.indices) - self.draw_count]] = 1
        return probabilities


class Policy(ABC):
    """Selects a slate from a prediction."""

    @abstractmethod
    def select_slate(self, prediction: Prediction, **options: Unpack[SlateOptions]) -> Slate:
        """Select `size` candidates, or as many as the candidates and `max_per_category` allow."""

    def estimate_cost(self, state: UserState, candidate_count: int) -> int:
        """Return the multiplications that `select_slate` needs, or 0 if it only sorts."""
        return 0


class Greedy(Policy):
    """Sorts by `Prediction.value`, or by the attribute that `order_by` names, and draws the explore slots."""

    def select_slate(self, prediction: Prediction, **options: Unpack[SlateOptions]) -> Slate:
        values = get_order_values(prediction, options.get("order_by"))
        indices = select_best(values, prediction.candidates, options)
        # A slate that the cap shortens still explores. One that has every candidate omits none to explore.
        length = len(indices) if len(indices) < len(values) else options["size"] or len(indices)
        greedy_count = max(length - options.get("explore_slots", 0), 0)
        if greedy_count < len(indices):
            options["prefix"] = indices[:greedy_count]
            return draw_slate(compute_exploration_log_weights(prediction), prediction.candidates, options)
        return Slate(indices, np.ones(len(indices)))


class Softmax(Policy):
    """Samples candidates without replacement, in proportion to their choice probabilities."""

    def select_slate(self, prediction: Prediction, **options: Unpack[SlateOptions]) -> Slate:
        return draw_slate(prediction.log_probability, prediction.candidates, options)


class Thompson(Policy):
    """Sorts by one joint sample from the posterior."""

    def select_slate(self, prediction: Prediction, **options: Unpack[SlateOptions]) -> Slate:
        candidates = prediction.candidates
        rng = np.random.default_rng(options.get("seed"))
        values = prediction.mean + prediction.state.posterior.sample_deviations(
            candidates, prediction.sd, rng
        )
        return Slate(select_best(values, candidates, options), None)

    def estimate_cost(self, state: UserState, candidate_count: int) -> int:
        return candidate_count**3 if state.predictor.learner.samples_jointly else 0


POLICIES: dict[str, Policy] = {"ucb": Greedy(), "softmax": Softmax(), "thompson": Thompson()}


def get_order_values(prediction: Prediction, order_by: OrderBy) -> Floats:
    """Return the sort key (N,) of a greedy slate."""
    # Where the two orders are equal, the UCB is used because normalising can round scores into ties.
    if order_by == "score" or prediction.state.predictor.choice_rule.preserves_ucb_order:
        return prediction.score
    if prediction.logits is not None:  # a lapse rate rounds small probabilities into ties
        return prediction.logits
    return prediction.log_probability if order_by == "probability" else prediction.log_value


def compute_exploration_log_weights(prediction: Prediction) -> Floats:
    """Return log(value · sd / ((1 + count) · (0.1 + age))), shape (N,).

    The count is that of all users' choices of the item. `value` grows with it, so alone it would keep a new
    item hidden. The age is the fraction of the recent choices that followed the item's first, or 0 if it has
    none: a low count is evidence against an old item, and not against a new one.
    """
    keys = prediction.candidates.keys
    population = prediction.population
    slots = population.resolve_slots(population.snapshot.slot_index.find_slots(keys), keys)
    counts: Floats = population.counts[LONGEST_COUNT_ROW].take(slots)
    sd: Floats = np.maximum(prediction.sd.astype(np.float64), _MIN_SD)
    window_length = min(max(int(population.choice_counts[0]), 1), _AGE_WINDOW_LENGTH)
    ages: Floats = (population.position - population.first_positions.take(slots)) / window_length
    evidence: Floats = (1 + counts) * (_AGE_OFFSET + ages.clip(0, 1))
    log_uncertainty: Floats = np.log(sd) - np.log(evidence)
    return prediction.log_value + log_uncertainty


def select_top_k(values: Floats, keys: Ints, user_key: int | None, top_k: int | None = None) -> Ints:
    """Return the indices of the `top_k` largest `values`, in descending order.

    Exact ties are ordered by a hash of `user_key` and the item's key, or by index if `user_key` is None.
    """
    if top_k is None or top_k >= len(values):
        eligible = np.arange(len(values))
    elif top_k and len(values) > _MIN_SUBSAMPLED_RATIO * top_k:
        # A subsample bounds the last value. Partitioning all values would be slow if most of them tie.
        bound = np.sort(values[:: isqrt(len(values) // top_k)])[-top_k]
        (eligible,) = (values > bound).nonzero()
        if len(eligible) < top_k:
            (tied,) = (values == bound).nonzero()
            if len(tied) > top_k:
                tied = tied[_compute_tie_breakers(tied, keys, user_key).argpartition(top_k)[:top_k]]
            eligible = np.concatenate([eligible, tied])
    else:
        partitioned = values.copy()
        partitioned.partition(-top_k)
        (eligible,) = (values >= partitioned[-top_k]).nonzero()
        if len(eligible) == top_k and len(set((best := values[eligible]).tolist())) == top_k:  # no ties
            return np.asarray(eligible[best.argsort()[::-1]])
    order: Ints = np.lexsort((_compute_tie_breakers(eligible, keys, user_key), -values[eligible]))
    return eligible[order[:top_k]]


def _compute_tie_breakers(indices: Ints, keys: Ints, user_key: int | None) -> Ints:
    if user_key is None:
        return indices
    tie_breakers: Ints = keys[indices] ^ np.uint64(user_key)
    tie_breakers *= np.uint64(0x9E3779B97F4A7C15)  # an odd multiplier mixes every bit into the high bits
    return tie_breakers


def select_best(values: Floats, candidates: Candidates, options: SlateOptions) -> Ints:
    """Return indices by descending value, skipping each candidate whose category has reached its cap."""
    user_key = options.get("user_key")
    if len(prefix := options.get("prefix", _NO_INDICES)):
        values = values.copy()
        values[prefix] = np.inf
        others = select_best(values, candidates, {**options, "prefix": _NO_INDICES})[len(prefix) :]
        return np.concatenate([prefix, others])
    if (cap := options.get("max_per_category")) is None:
        return select_top_k(values, candidates.keys, user_key, options["size"])
    categories = candidates.category_keys
    size = options["size"] or len(values)
    prefix_length = size
    while True:
        prefix_length *= _PREFIX_GROWTH_FACTOR
        order = select_top_k(values, candidates.keys, user_key, prefix_length)
        selected: Ints = order[_number_within_categories(categories[order]) <= cap]
        if len(selected) >= size or len(order) == len(values):
            return selected[:size]


def draw_slate(log_weights: Floats, candidates: Candidates, options: SlateOptions) -> Slate:
    """Fill the positions after the `prefix` with draws in proportion to exp(`log_weights`).

    A candidate of a weighted sample is drawn on behalf of all that it represents. Its propensity is therefore
    divided by its weight, which makes it the product of the probabilities of being sampled and being drawn.
    """
    prefix = options.get("prefix", _NO_INDICES)
    # Sorting log-weights plus Gumbel noise is equivalent to sampling sequentially, also if some are skipped.
    # The shift keeps the noise above the rounding error where every remaining weight is tiny.
    log_weights = log_weights.astype(np.float64)
    if candidates.weights is not None:
        log_weights += np.log(candidates.weights)
    log_weights[prefix] = -np.inf
    log_weights -= log_weights.max(initial=-np.inf)
    noisy: Floats = log_weights + np.random.default_rng(options.get("seed")).gumbel(size=len(log_weights))
    indices = select_best(noisy, candidates, options)
    drawn = indices[len(prefix) :]

    last_positions = _find_last_eligible_positions(indices, candidates, options.get("max_per_category"))
    last_draws: Ints = np.maximum(last_positions - len(prefix), -1)
    log_sums: Floats = np.full(len(drawn) + 1, -np.inf)  # by last draw, from -1
    np.logaddexp.at(log_sums, last_draws + 1, log_weights)
    log_totals: Floats = np.logaddexp.accumulate(log_sums[:0:-1])[::-1]
    propensities: Floats = np.ones(len(indices))
    propensities[len(prefix) :] = np.exp(log_weights[drawn] - log_totals)
    if candidates.weights is not None:
        propensities[len(prefix) :] /= candidates.weights[drawn]
    return Slate(indices, propensities, Draws(log_weights, last_draws, log_totals))


def _find_last_eligible_positions(indices: Ints, candidates: Candidates, cap: int | None) -> Ints:
    """Return the last position of the slate `indices` that each candidate could have taken, shape (N,)."""
    positions: Ints = np.full(len(candidates), len(indices) - 1)
    if cap is not None:
        categories = candidates.category_keys
        (filling,) = (_number_within_categories(categories[indices]) == cap).nonzero()
        filling = filling[categories[indices[filling]].argsort()]
        full_categories: Ints = categories[indices[filling]]
        is_capped: Mask = np.isin(categories, full_categories)
        positions[is_capped] = filling[full_categories.searchsorted(categories[is_capped])]
    positions[indices] = np.arange(len(indices))
    return positions


def _number_within_categories(categories: Ints) -> Ints:
    """Number the occurrences of each category from 1. `NO_CATEGORY` always gets 0."""
    order: Ints = categories.argsort(kind="stable")
    grouped: Ints = categories[order]
    numbers: Ints = np.empty(len(order), np.intp)
    numbers[order] = np.arange(1, len(order) + 1) - grouped.searchsorted(grouped)
    numbers[categories == NO_CATEGORY] = 0
    return numbers
