"""Finds the candidates that can reach the slate, and weights a sample of the others for the normaliser.

Each round scores a sample of the remaining candidates exactly, fits a `Surrogate` to it, and discards those
whose estimate plus a margin is below the slate's last exact value. The margin follows the largest observed
residual, so a surrogate that fits badly discards nothing. Shapes: N candidates, K latent classes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.candidates import Candidates, SampleWeights
from explorank.models.keys import find_key_indices
from explorank.models.learned.mixture import marginalise_classes
from explorank.models.policies import (
    SlateOptions,
    compute_exploration_log_weights,
    draw_slate,
    get_order_values,
    select_best,
)
from explorank.models.population import PopulationStatistics
from explorank.models.predictor import Prediction, UserState
from explorank.models.retrieval.covariates import compute_covariates
from explorank.models.retrieval.peaks import build_far_anchor, build_peak_anchors, build_probes, list_peaks
from explorank.models.retrieval.surrogate import Surrogate, find_outliers
from explorank.models.retrieval.tail import TailSampler

_MIN_CANDIDATES = 50_000
_MAX_SLATE_SIZE = 500

# Below either of these, scoring every candidate under a GP is about as fast.
_MIN_RATINGS = 5
_MIN_KERNEL_VALUES = 3_000_000  # (ratings + `_FIXED_COST_RATINGS`) × candidates
_FIXED_COST_RATINGS = 15  # the cost of a candidate apart from its kernel values
_MAX_FEATURES = 512
_SAMPLE_SIZE = 3000
_SAMPLES_PER_WEIGHT = 12  # of the surrogate
_LEADER_COUNT = 1000  # the candidates with the highest estimates, which each round scores exactly
_MARGIN_FACTOR = 1.4  # times the largest residual: about 5 standard deviations, if residuals are normal
# If a leader is this probable, one missed candidate could move the normaliser, so the margin is wider.
_CONCENTRATED_PROBABILITY = 0.005
_CONCENTRATED_MARGIN_FACTOR = 2.0
_FIRST_PASS_COLUMNS = 8  # targets and anchors; up to this many, reading the points dominates the product
_MAX_SKIPPED_PEAK_MASS = 5e-4  # the probability of one item at each peak whose neighbours are not searched
_LANDMARK_COUNT = 192
_MAX_REMAINING_SHARE = 0.8  # a round that keeps more of its candidates is the last
_MAX_TARGET = 1e20  # keeps the surrogate finite in float32
_SCORED_BLOCK_SIZE = 16_384  # bounds the memory of exact scores
_RUNNER_UP_COUNT = 200  # of the shortlist, whose final normalisers may reorder a learned model's candidates
_TAIL_SIZE = 2000
_MAX_RELATIVE_ERROR = 0.02  # of a normaliser
_ERROR_SIGMAS = 4


class RetrievalQuery(NamedTuple):
    """The ranking for which candidates are retrieved."""

    state: UserState
    population: PopulationStatistics | None
    predict: Callable[[Candidates], Prediction]
    options: SlateOptions
    is_softmax: bool  # whether the policy draws every position, rather than only the explore slots
    max_scored_count: int  # of one call of `predict`; at most half of the candidates
    max_probability_error: float = 1.0  # absolute


def is_retrievable(state: UserState, candidates: Candidates, slate_size: int | None) -> bool:
    """Return whether `predict_shortlist` applies to a ranking, and may be faster than the exact one."""
    if len(candidates) <= _MIN_CANDIDATES or slate_size is None or slate_size > _MAX_SLATE_SIZE:
        return False
    model = state.predictor.model
    min_ratings = max(_MIN_RATINGS, _MIN_KERNEL_VALUES / len(candidates) - _FIXED_COST_RATINGS)
    is_expensive = model.learned or (state.posterior.prediction_cost and state.rating_count >= min_ratings)
    return bool(is_expensive and 0 < len(model.features) <= _MAX_FEATURES and candidates.allow_float32)


def predict_shortlist(query: RetrievalQuery, candidates: Candidates) -> Prediction | None:
    """Predict for a weighted subset of `candidates`, whose rows must ascend.

    Return None if the error bounds need more than `max_scored_count` exact scores.
    """
    search = _Search(query, candidates)
    if not search.find_slate():
        return None
    shortlist, sampler = search.split_candidates()
    is_random = query.is_softmax or query.options.get("explore_slots")
    # A fixed sample makes a greedy ranking repeatable. Draws need a new one, to reach every candidate.
    (rng,) = np.random.default_rng(query.options.get("seed") if is_random else 0).spawn(1)
    tail_size = 2 * _TAIL_SIZE if is_random else _TAIL_SIZE
    while len(shortlist) + tail_size <= query.max_scored_count:
        draws, draw_weights = sampler.draw_sample(tail_size, rng)
        tail, inverse = np.unique(draws, return_inverse=True)
        weights: Floats = np.concatenate([np.ones(len(shortlist)), np.bincount(inverse, draw_weights)])
        subset = candidates.take(np.concatenate([shortlist, tail]))
        subset.sample_weights = SampleWeights(weights, len(candidates))
        prediction = query.predict(subset)
        error_ratio = _estimate_error_ratio(query, prediction, len(shortlist) + inverse, draw_weights)
        if error_ratio <= 1:
            return prediction
        tail_size = int(tail_size * min(1.5 * error_ratio**2, 8))
    return None


class _Search:
    """The rounds of one retrieval. Indices refer to `candidates`.

    A candidate's two *targets* are its sort key and its logit, both relative to those of a *reference*
    candidate. Latent classes keep their first normalisers, so the results of all predictions are comparable.
    """

    def __init__(self, query: RetrievalQuery, candidates: Candidates) -> None:
        self._query = query
        self._candidates = candidates
        self._points, self._rows = candidates.get_cached_points()
        self._covariates = compute_covariates(query.state, candidates, query.population)
        self._rng = np.random.default_rng(0)
        self._reference = 0
        self._reference_joint: Floats | None = None
        self._log_total = 0.0  # a rough logarithm of the sum of exp(logit) over all candidates
        self._logit_factor: float | None = None  # set if the logit is this multiple of the sort key
        self._anchors: Floats = self._points[:0]  # of every peak, even if its neighbours are not searched
        self._scored: list[tuple[Ints, Floats]] = []  # indices, and their targets (2, ·)
        self._slate: Ints = np.empty(0, np.intp)  # the best of the scored candidates
        self._slate_values: Floats = np.empty(0)
        # Of the sort key and, without a `_logit_factor`, the logit. A scored candidate's sort key is −inf.
        self._estimates: Floats = np.empty((1, 0), np.float32)

    def find_slate(self) -> bool:
        """Score every candidate that can reach the slate, or return False if too many can."""
        column_count = self._points.shape[1]
        remaining = self._run_first_round()
        if remaining is None:
            return False
        previous_count = np.inf
        while self._is_round_useful(len(remaining), previous_count):
            previous_count = len(remaining)
            sample = remaining[self._draw_sample(len(remaining), column_count + _LANDMARK_COUNT)]
            targets = self._score_exactly(sample)
            is_typical = self._find_typical(sample)
            surrogate = self._fit_surrogate(sample, targets, _LANDMARK_COUNT)
            self._estimates[:, remaining] = surrogate.estimate_targets(remaining)
            fitted: Floats = self._estimates[0, sample]
            self._estimates[0, sample] = -np.inf
            margin = self._score_leaders(remaining, targets[0, is_typical], fitted[is_typical])
            if margin is None:
                return False
            remaining = self._find_above(self._get_threshold() - margin, remaining)
        if len(remaining) > self._query.max_scored_count:
            return False
        self._score_exactly(remaining)
        return True

    def split_candidates(self) -> tuple[Ints, TailSampler]:
        """Return the shortlist, and a sampler of the other candidates. This ends the search."""
        indices: Ints = np.concatenate([indices for indices, _ in self._scored])
        values, logits = np.concatenate([targets for _, targets in self._scored], axis=1)
        is_listed: Mask = logits > self._log_total - np.log(2 * _TAIL_SIZE)  # too heavy to be sampled
        best_count = min(2 * len(self._slate) + _RUNNER_UP_COUNT, len(indices))
        for target in values, logits:
            is_listed[target.argpartition(-best_count)[-best_count:]] = True
        individual = self._covariates.individual
        is_tried = self._query.state.tried_keys.find_members(self._candidates.take(individual).keys)
        shortlist: Ints = np.unique(np.concatenate([indices[is_listed], individual[is_tried], self._slate]))
        estimated_logits = self._estimates[-1]
        if self._logit_factor:
            estimated_logits *= self._logit_factor
        estimated_logits[indices] = logits.clip(-_MAX_TARGET, _MAX_TARGET)
        return shortlist, TailSampler(estimated_logits, shortlist)

    def _run_first_round(self) -> Ints | None:
        """Estimate all candidates and score the outliers. Return those that remain, or None to give up."""
        individual = self._covariates.individual
        sample = self._draw_sample(len(self._rows), self._points.shape[1])
        if len(individual) + len(sample) > self._query.max_scored_count:
            return None
        sample = sample[find_key_indices(individual, sample) == len(individual)]
        targets = self._score_first_sample(sample)
        if not np.abs(targets).max() < _MAX_TARGET:
            return None
        peaks, peak_targets = self._probe_peaks()
        sampled_points: Floats = self._points.take(self._rows[sample], axis=0)
        first_count = _FIRST_PASS_COLUMNS - (2 if self._logit_factor else 3)
        anchors: Floats = np.concatenate(
            [build_far_anchor(sampled_points), build_peak_anchors(peaks[:first_count], sampled_points)]
        )
        self._anchors = np.concatenate([anchors, build_peak_anchors(peaks, sampled_points)])
        is_typical = self._find_typical(sample)
        if is_typical.mean() < 0.5:
            return None
        sample = sample[is_typical]
        targets = targets[:, is_typical]
        surrogate = self._fit_surrogate(sample, targets)
        fitted = surrogate.estimate_targets(sample)[0]
        is_last_round = not self._is_round_useful(len(self._rows), np.inf)
        if is_last_round and self._estimate_remaining_share(fitted, targets[0]) > _MAX_REMAINING_SHARE:
            return None
        self._estimates = surrogate.estimate_targets(slice(None), anchors)
        for scored, _ in self._scored:
            self._estimates[0, scored] = -np.inf
        if (margin := self._score_leaders(None, targets[0], fitted)) is None:
            return None

        is_relevant = self._find_relevant_peaks(peak_targets[:, first_count:] + surrogate.max_required_offset)
        if is_relevant.any():
            anchors = build_peak_anchors(peaks[first_count:][is_relevant], sampled_points)
            neighbours = find_outliers(self._points, self._rows, anchors)
            if len(neighbours) > self._query.max_scored_count:
                return None
            self._score_exactly(neighbours[self._estimates[0, neighbours] > -np.inf])
        return self._find_above(self._get_threshold() - margin, None)

    def _probe_peaks(self) -> tuple[Floats, Floats]:
        """Return the peaks' scaled points, and the highest targets (2, P) near each, best first."""
        peaks = list_peaks(self._query.state)
        probes = build_probes(self._candidates.take(np.array([self._reference])), peaks)
        targets = self._compute_targets(self._query.predict(probes), -1)[:, :-1]
        targets = np.maximum(targets[:, : len(peaks)], targets[:, len(peaks) :])
        order: Ints = np.argsort(-targets[0], kind="stable")
        return probes.points[order], targets[:, order]

    def _find_relevant_peaks(self, targets: Floats) -> Mask:
        """Return whether an item at each peak could reach the slate, or change the normaliser."""
        values, logits = targets
        order: Ints = logits.argsort()
        is_relevant: Mask = values >= self._get_threshold()
        log_masses: Floats = np.logaddexp.accumulate(logits[order]) - self._log_total
        is_relevant[order] |= log_masses > np.log(_MAX_SKIPPED_PEAK_MASS)
        return is_relevant

    def _fit_surrogate(self, sample: Ints, targets: Floats, landmark_count: int = 0) -> Surrogate:
        return Surrogate(
            self._points,
            self._rows,
            self._covariates,
            sample=sample,
            targets=targets[:1] if self._logit_factor else targets,
            landmark_count=landmark_count,
        )

    def _is_round_useful(self, count: int, previous_count: float) -> bool:
        """Return whether a round with landmarks on `count` candidates should cost less than it saves."""
        exact_cost = self._query.state.predictor.estimate_cost(self._query.state, 1)
        landmark_cost = _LANDMARK_COUNT * (self._points.shape[1] + 100)
        sample_cost = 3 * _SAMPLE_SIZE * (exact_cost + _LANDMARK_COUNT**2)
        is_cheaper = count * (exact_cost - 2 * landmark_cost) > sample_cost
        return is_cheaper and count < _MAX_REMAINING_SHARE * previous_count

    def _estimate_remaining_share(self, estimates: Floats, values: Floats) -> float:
        """Return the share of a sample that would remain if the slate's values were the best seen so far."""
        margin = _MARGIN_FACTOR * float((values - estimates).max(initial=0))
        return float((estimates + margin >= max(values.max(), self._slate_values.min())).mean())

    def _draw_sample(self, count: int, weight_count: int) -> Ints:
        size = min(max(_SAMPLE_SIZE, _SAMPLES_PER_WEIGHT * weight_count), count)
        return np.sort(self._rng.choice(count, size, replace=False, shuffle=False))

    def _score_leaders(self, indices: Ints | None, values: Floats, fitted: Floats) -> float | None:
        """Score the outliers and the leaders among `indices`, or among all, and return the margin.

        `values` and `fitted` are the exact and the estimated sort keys of a sample of those candidates.
        Return None if there are too many outliers.
        """
        estimates = self._estimates[0]
        finite: Floats = np.sort(np.where(np.isfinite(fitted), fitted, -np.inf))
        rank = len(finite) * _LEADER_COUNT // len(estimates if indices is None else indices)
        found = self._find_above(float(finite[-rank - 1]) if rank < len(finite) else -np.inf, indices)
        is_outlier: Mask = ~np.isfinite(estimates[found])
        if np.count_nonzero(is_outlier) > self._query.max_scored_count:
            return None
        leaders = found[~is_outlier]
        leaders = leaders[np.argsort(-estimates[leaders], kind="stable")[: 2 * _LEADER_COUNT]]
        leader_estimates: Floats = estimates[leaders]
        leader_values, leader_logits = self._score_exactly(np.concatenate([leaders, found[is_outlier]]))
        leader_residuals: Floats = (leader_values[: len(leaders)] - leader_estimates)[
            self._find_typical(leaders)
        ]
        residuals: Floats = np.concatenate([values - fitted, leader_residuals])
        max_logit = leader_logits.max(initial=0)  # the reference has 0
        is_concentrated = max_logit - self._log_total > np.log(_CONCENTRATED_PROBABILITY)
        factor = _CONCENTRATED_MARGIN_FACTOR if is_concentrated else _MARGIN_FACTOR
        return factor * float(np.fmax.reduce(residuals, initial=0))

    def _find_typical(self, indices: Ints) -> Mask:
        """Return whether each candidate is neither close to a peak nor far from the centre."""
        products: Floats = self._anchors @ self._points.take(self._rows[indices], axis=0).T
        is_typical: Mask = products.max(axis=0) <= 0
        return is_typical

    def _find_above(self, threshold: float, indices: Ints | None) -> Ints:
        """Return those of `indices`, or of all, that are unscored and not estimated below `threshold`."""
        estimates = self._estimates[0] if indices is None else self._estimates[0, indices]
        found: Ints = np.flatnonzero(~(estimates <= threshold))
        return found if indices is None else indices[found]

    def _get_threshold(self) -> float:
        """Return a sort key that a candidate must exceed to enter the slate, despite rounding and ties."""
        if len(self._slate) != self._query.options["size"]:
            return -np.inf
        last_value = float(self._slate_values.min())
        return last_value - 1e-5 * abs(last_value) - 1e-30

    def _score_first_sample(self, sample: Ints) -> Floats:
        """Score `sample` and the individuals, select the reference, and return the sample's targets."""
        individual = self._covariates.individual
        indices: Ints = np.concatenate([sample, individual])
        weights: Floats = np.ones(len(indices))
        weights[: len(sample)] = (len(self._rows) - len(individual)) / len(sample)
        subset = self._candidates.take(indices)
        subset.sample_weights = SampleWeights(weights, len(self._rows))
        prediction = self._query.predict(subset)
        best = int(get_order_values(prediction, self._query.options.get("order_by"))[: len(sample)].argmax())
        self._reference = int(sample[best])
        if prediction.joint is not None:
            self._reference_joint = prediction.joint[:, best, None]
        values, logits = targets = self._compute_targets(prediction, best)
        self._log_total = float(logits.max() + np.log(np.exp(logits - logits.max()) @ weights))
        if values[lowest := values.argmin()] < 0:
            factor = float(logits[lowest] / values[lowest])
            if np.abs(logits - factor * values).max() < 1e-6 and 0 < factor < _MAX_TARGET:
                self._logit_factor = factor
        self._record_scores(indices, targets)
        return targets[:, : len(sample)]

    def _score_exactly(self, indices: Ints) -> Floats:
        """Return the targets (2, len(indices)), and update the slate."""
        blocks: list[Floats] = [np.empty((2, 0))]
        for start in range(0, len(indices), _SCORED_BLOCK_SIZE):
            block = indices[start : start + _SCORED_BLOCK_SIZE]
            prediction = self._query.predict(self._candidates.take(np.append(block, self._reference)))
            blocks.append(self._compute_targets(prediction, -1)[:, :-1])
            self._record_scores(block, blocks[-1])
        self._estimates[0, indices] = -np.inf
        return np.concatenate(blocks, axis=1)

    def _compute_targets(self, prediction: Prediction, reference: int) -> Floats:
        """Return the targets of a prediction that has the reference at the index `reference`."""
        values = get_order_values(prediction, self._query.options.get("order_by"))
        logits = prediction.log_probability if prediction.logits is None else prediction.logits
        if (joint := prediction.joint) is not None and self._reference_joint is not None:
            logits = marginalise_classes((joint - joint[:, reference, None] + self._reference_joint)[None])[0]
            if values is not prediction.score:
                values = values + (logits - prediction.log_probability)
        return np.stack([values - values[reference], logits - logits[reference]])

    def _record_scores(self, indices: Ints, targets: Floats) -> None:
        """Store the `targets` of `indices`, which were not scored before, and update the slate."""
        self._scored.append((indices, targets))
        (contenders,) = (targets[0] > self._get_threshold()).nonzero()
        pool: Ints = np.concatenate([self._slate, indices[contenders]])
        pool_values: Floats = np.concatenate([self._slate_values, targets[0, contenders]])
        best = select_best(pool_values, self._candidates.take(pool), self._query.options)
        self._slate = pool[best]
        self._slate_values = pool_values[best]


def _estimate_error_ratio(
    query: RetrievalQuery, prediction: Prediction, draws: Ints, draw_weights: Floats
) -> float:
    """Return the largest ratio of a normaliser's error bound to its limit. `draws` index the prediction."""
    sample_weights = prediction.candidates.sample_weights
    assert sample_weights is not None

    def estimate_relative_error(log_masses: Floats) -> float:
        masses: Floats = np.exp(log_masses - log_masses.max())
        contributions: Floats = masses[draws] * draw_weights
        standard_error = contributions.std() * len(draws) ** 0.5
        return float(_ERROR_SIGMAS * standard_error / (masses @ sample_weights.weights))

    options = query.options
    slate = select_best(get_order_values(prediction, options.get("order_by")), prediction.candidates, options)
    joint: Floats = prediction.log_probability[None] if prediction.joint is None else prediction.joint
    class_logits: Floats = joint if prediction.logits is None else prediction.logits[None]
    class_errors: Floats = np.array([estimate_relative_error(row) for row in class_logits])
    class_shares: Floats = np.exp(joint - prediction.log_probability)
    errors: Floats = class_errors @ class_shares
    ratios = [
        errors[slate].max() / _MAX_RELATIVE_ERROR,
        errors @ (prediction.probability * sample_weights.weights) / _MAX_RELATIVE_ERROR,
        (errors * prediction.probability).max() / query.max_probability_error,
    ]
    if query.is_softmax or options.get("explore_slots"):
        log_masses = (
            prediction.log_probability if query.is_softmax else compute_exploration_log_weights(prediction)
        )
        # The last draw depends most on the tail if the best candidates have filled the earlier positions.
        last_draw = draw_slate(
            log_masses, prediction.candidates, {**options, "seed": 0, "prefix": slate[:-1]}
        )
        assert last_draw.draws is not None
        eligible_masses: Floats = np.where(last_draw.draws.last_draws >= 0, log_masses, -np.inf)
        ratios.append(estimate_relative_error(eligible_masses) / _MAX_RELATIVE_ERROR)
    return float(np.nan_to_num(np.max(ratios), nan=np.inf))
