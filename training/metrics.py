"""The log-probability, rank and explore probability that a forecast gives each choice of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import digamma

from explorank.models.arrays import Floats, Mask
from explorank.training.estimators.interface import Forecast
from explorank.training.replay.batch import Batch

_TIE_TOLERANCE = 1e-9  # logits closer than this differ only by rounding
_MAX_SAFE_LOGIT = 300


@dataclass(frozen=True)
class Outcomes:
    """One entry for each scored step, in the order of `batch.trials[batch.scored]`."""

    log_probability: Floats
    higher_count: Floats  # candidates with a higher probability than the chosen item
    tied_count: Floats  # candidates with the same probability, including the chosen item
    explore_probability: Floats
    rating: Floats  # the predicted rating, or NaN
    rating_sd: Floats

    @classmethod
    def from_parts(cls, parts: Sequence[Outcomes]) -> Self:
        """Concatenate the outcomes of several batches."""
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    def select_choices(self, mask: Mask) -> Outcomes:
        """Return the outcomes of the choices in `mask`."""
        return Outcomes(**{name: values[mask] for name, values in vars(self).items()})

    def compute_ndcg(self, top_k: int) -> Floats:
        """Return the expected 1 / log₂(1 + rank), or 0 below the `top_k`, with ties broken at random."""
        cumulative_gains = np.append(0, np.cumsum(1 / np.log2(np.arange(top_k) + 2)))
        first = self.higher_count.clip(max=top_k).astype(np.intp)
        last = (self.higher_count + self.tied_count).clip(max=top_k).astype(np.intp)
        return np.asarray((cumulative_gains[last] - cumulative_gains[first]) / self.tied_count)

    def compute_reciprocal_rank(self) -> Floats:
        """Return the expected 1 / rank, with ties broken at random. An infinite `higher_count` gives 0."""
        first_rank = self.higher_count.clip(max=1e300) + 1
        return np.asarray((digamma(first_rank + self.tied_count) - digamma(first_rank)) / self.tied_count)

    def compute_hit_rate(self, top_k: int) -> Floats:
        """Return the probability that the chosen item is in the `top_k`, with ties broken at random."""
        return ((top_k - self.higher_count) / self.tied_count).clip(0, 1)


def compute_chosen_log_probabilities(batch: Batch, logits: Floats) -> Floats:
    """Return log p(chosen) (B, S), which is finite however small p is. Overwrites `logits`."""
    return _exponentiate_in_place(_subtract_chosen(batch, logits))[0]


def score_forecast(batch: Batch, forecast: Forecast) -> Outcomes:
    """Compare `forecast` with the batch's choices. Overwrites `forecast.logits`."""
    logits = _subtract_chosen(batch, forecast.logits)
    higher_count = _count_candidates(logits > _TIE_TOLERANCE)
    tied_count = _count_candidates(logits >= -_TIE_TOLERANCE) - higher_count
    log_probability, total_weight = _exponentiate_in_place(logits)
    explore_probability = (1 - batch.sum_over_tried(logits) / total_weight).clip(0, 1)
    scored = batch.scored
    missing = np.full(scored.shape, np.nan)
    return Outcomes(
        log_probability=log_probability[scored],
        higher_count=higher_count[scored],
        tied_count=tied_count[scored],
        explore_probability=explore_probability[scored],
        rating=(missing if forecast.rating is None else forecast.rating)[scored],
        rating_sd=(missing if forecast.rating_sd is None else forecast.rating_sd)[scored],
    )


def _subtract_chosen(batch: Batch, logits: Floats) -> Floats:
    """The logits relative to the chosen item's, with −inf in masked columns."""
    is_reusable = logits.shape == batch.shape and logits.flags.carray and logits.dtype == np.float64
    relative = logits if is_reusable else np.empty(batch.shape)
    np.subtract(logits, batch.select_chosen(logits)[..., None], out=relative, dtype=np.float64)
    if batch.penalty is not None:
        relative += batch.penalty
    return relative


def _exponentiate_in_place(logits: Floats) -> tuple[Floats, Floats]:
    """Replace relative `logits` by softmax weights. Returns log p(chosen) and the sum of the weights."""
    shift: Floats | float = 0.0
    if logits.max() > _MAX_SAFE_LOGIT:  # the chosen item has weight 1, so only overflow needs a guard
        shift = logits.max(axis=2)
        logits -= np.asarray(shift)[..., None]
    np.exp(logits, out=logits)
    total_weight = (logits @ np.ones(logits.shape[2])).clip(1e-300)
    return -shift - np.log(total_weight), total_weight


def _count_candidates(mask: Mask) -> Floats:
    """`mask.sum(axis=2)` as a matrix product, which is faster."""
    return np.asarray(mask.astype(np.float32) @ np.ones(mask.shape[2], np.float32), np.float64)
