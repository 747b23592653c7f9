"""NDCG, hit rate, MRR, catalogue coverage and pseudo-R², with 95% intervals clustered by user."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.bootstrap import Interval, compute_percentile_interval, resample_totals
from explorank.training.metrics import Outcomes
from explorank.training.replay.batch import Batch

TOP_K = 10

_Z_95 = float(ndtri(0.975))


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, which is None with fewer than two users."""

    value: float
    interval: Interval | None


@dataclass(frozen=True)
class RankingMetrics:
    """One model's metrics on a set of choices.

    Attributes
    ----------
    estimates : mapping of str to Estimate
        `ndcg_10`, `hit_rate_10`, `mrr`, `pseudo_r2`, `coverage` and, if any choice is highly rated,
        `liked_ndcg_10`.
    resamples : mapping of str to ndarray
        The bootstrap values of each metric except `coverage`.
    """

    estimates: dict[str, Estimate]
    resamples: Mapping[str, Floats]

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Outcomes,
        *,
        users: Ints,
        option_counts: Ints,
        is_liked: Mask,
        top_items: Ints,
        catalogue_size: int,
        seed: int,
    ) -> Self:
        """Summarise `outcomes`. The other arrays have one entry for each of its choices."""
        ndcg = outcomes.compute_ndcg(TOP_K)
        ones = np.ones(len(users))
        random_loss = np.log(option_counts)
        ratios = {  # each metric is the sum of the first array over the sum of the second
            "ndcg_10": (ndcg, ones),
            "hit_rate_10": (outcomes.compute_hit_rate(TOP_K), ones),
            "mrr": (outcomes.compute_reciprocal_rank(), ones),
            "pseudo_r2": (outcomes.log_probability + random_loss, random_loss),
        }
        if is_liked.any():
            ratios["liked_ndcg_10"] = (ndcg * is_liked, ones * is_liked)
        distinct_users, clusters = np.unique(users, return_inverse=True)
        sums = np.zeros((len(distinct_users), len(ratios), 2))
        np.add.at(sums, clusters, np.array(list(ratios.values())).transpose(2, 0, 1))
        totals = np.concatenate([sums.sum(axis=0)[None], resample_totals(sums, seed)])
        with np.errstate(invalid="ignore"):  # a resample may have no highly rated choice
            values = dict(zip(ratios, (totals[..., 0] / totals[..., 1]).T, strict=True))
        estimates = {
            name: Estimate(float(value[0]), compute_percentile_interval(value[1:]))
            for name, value in values.items()
        }
        estimates["coverage"] = _estimate_coverage(top_items, clusters, catalogue_size)
        return cls(estimates, {name: value[1:] for name, value in values.items()})

    def compute_difference(self, other: RankingMetrics, metric: str) -> Estimate:
        """Return `metric` minus that of `other`, which must have the same choices and seed."""
        return Estimate(
            self.estimates[metric].value - other.estimates[metric].value,
            compute_percentile_interval(self.resamples[metric] - other.resamples[metric]),
        )


def select_top_items(batch: Batch, sort_keys: Floats, tie_breaks: Floats) -> Ints:
    """Return the `TOP_K` best items of each scored step, in any order and padded with −1.

    Ties go by `tie_breaks`, one value for each item, so that a constant ranking gains no coverage from them.
    """
    all_keys = np.broadcast_to(sort_keys if batch.penalty is None else sort_keys + batch.penalty, batch.shape)
    all_rows = np.broadcast_to(batch.options, batch.shape)
    top_items = np.full((batch.scored.sum(), TOP_K), -1)
    for index, step in enumerate(zip(*batch.scored.nonzero(), strict=True)):
        keys = all_keys[step]
        cutoff = max(len(keys) - TOP_K, 0)
        (columns,) = ((keys >= np.partition(keys, cutoff)[cutoff]) & (keys > -np.inf)).nonzero()
        items = batch.log.items.item[all_rows[step][columns]]
        if len(items) > TOP_K:
            priorities = np.where(keys[columns] > keys[columns].min(), -1, tie_breaks[items])
            items = items[priorities.argpartition(TOP_K)[:TOP_K]]
        top_items[index, : len(items)] = items
    return top_items


def _estimate_coverage(top_items: Ints, clusters: Ints, catalogue_size: int) -> Estimate:
    """The interval is a jackknife over users, because a resample repeats users and so covers fewer items."""
    cluster_count = int(clusters.max()) + 1
    pairs = np.unique((top_items * cluster_count + clusters[:, None])[top_items >= 0])
    items, pair_clusters = np.divmod(pairs, cluster_count)
    _, first_pairs, user_counts = np.unique(items, return_index=True, return_counts=True)
    coverage = len(first_pairs) / catalogue_size
    if cluster_count < 2:
        return Estimate(coverage, None)
    exclusive_counts = np.bincount(pair_clusters[first_pairs[user_counts == 1]], minlength=cluster_count)
    margin = _Z_95 * float(np.sqrt((cluster_count - 1) * exclusive_counts.var())) / catalogue_size
    return Estimate(coverage, (max(coverage - margin, 0.0), min(coverage + margin, 1.0)))
