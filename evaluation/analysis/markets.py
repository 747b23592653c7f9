"""S15 to S17: correlations across markets, and tests of their causal direction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform
from sklearn.preprocessing import KernelCenterer
from statsmodels.gam.api import BSplines, GLMGam

from explorank.evaluation.analysis.errors import require_data, run_if_supported
from explorank.evaluation.analysis.estimates import (
    Estimate,
    average_over_items,
    compute_group_means,
    compute_z_scores,
    estimate_partial_correlation,
    has_variation,
)
from explorank.evaluation.analysis.regression import find_complete_rows
from explorank.evaluation.analysis.study import Study
from explorank.models.arrays import Floats

SPLIT_SIZE = 100  # the number of ratings in each training set and each test set of S16
SPLIT_COUNT = 100
MAX_UNITS = 400  # markets or users in an additive-noise test

_MIN_UNITS = 20
_MIN_MARKETS = 6
_MIN_MARKET_CHOICES = 30
_MIN_USER_CHOICES = 5
_HSIC_PERMUTATIONS = 499


@dataclass(frozen=True)
class MarketCorrelation:
    """The result of S15 and S16: two statistics of each market, and their correlation."""

    markets: list[str]
    x: list[float]
    y: list[float]
    r: Estimate
    partial: Estimate | None
    given: list[str]  # the covariates of `partial`


@dataclass(frozen=True)
class IndependenceTest:
    """An HSIC test of whether the residuals of a spline regression are independent of its predictor."""

    hsic: float
    p: float
    x: list[float]  # standardised
    residuals: list[float]


@dataclass(frozen=True)
class DirectionTest:
    """An additive-noise test. It favours a direction if independence is rejected at 5% only in the other."""

    cause: str  # as Schulz et al. propose
    effect: str
    units: int
    forward: IndependenceTest
    backward: IndependenceTest
    favours: str  # "forward", "backward" or "neither"


@dataclass(frozen=True)
class CausalDirections:
    """The result of S17, with the testable links among "environment", "predictability" and "uncertainty"."""

    links: Mapping[str, DirectionTest]


def environment(study: Study) -> MarketCorrelation:
    """S15: Do users explore more in markets whose items are rated higher?

    Returns
    -------
    MarketCorrelation
        `x` is the mean rating of each market's items, and `y` its proportion of novel choices.

    Raises
    ------
    Unsupported
        If the log lacks six markets, ratings or repeat choices.
    """
    _require_markets(study)
    study.require_repeats()
    table = study.table
    rating = study.mean_rating
    if rating is None:
        study.require_ratings()
        rating = table.rating
    quality = average_over_items(rating, table.item, table.market + 1, len(study.log.markets) + 1)[1:]
    exploration_rate = _compute_market_means(study, np.where(table.free, table.explored, np.nan))
    return _correlate_markets(study, quality, exploration_rate)


def predictability(study: Study) -> MarketCorrelation:
    """S16: Are novel choices rated higher in markets where features predict ratings well?

    Returns
    -------
    MarketCorrelation
        `x` is the correlation of predicted and observed ratings for a linear model trained on 100 choices
        and tested on 100 others, averaged over 100 splits. `y` is the mean rating of novel choices.

    Raises
    ------
    Unsupported
        If the log lacks item features, or six markets with 200 ratings each.
    """
    _require_markets(study)
    study.require_ratings()
    study.require_features()
    table = study.table
    rng = study.create_rng()
    columns = [np.ones(len(study.log)), *map(compute_z_scores, study.features.values())]
    design = np.nan_to_num(np.column_stack(columns))
    rated = np.flatnonzero(np.isfinite(table.rating) & (table.market >= 0))
    counts = np.bincount(table.market[rated], minlength=len(study.log.markets))
    markets = np.flatnonzero(counts >= 2 * SPLIT_SIZE)
    require_data(len(markets) >= _MIN_MARKETS, f"{_MIN_MARKETS} markets with {2 * SPLIT_SIZE} ratings each")
    market_events = np.split(rated[np.argsort(table.market[rated], kind="stable")], counts.cumsum())
    scores = np.full(len(counts), np.nan)
    for market in markets:
        splits = [
            rng.choice(market_events[market], 2 * SPLIT_SIZE, replace=False) for _ in range(SPLIT_COUNT)
        ]
        train, test = np.hsplit(np.array(splits), 2)
        predicted = (design[test] @ np.linalg.pinv(design[train]) @ table.rating[train, None])[..., 0]
        scores[market] = _correlate_rows(predicted, table.rating[test]).mean()
    novel_rating = _compute_market_means(study, np.where(table.explored, table.rating, np.nan))
    return _correlate_markets(study, scores, novel_rating)


def causal_direction(study: Study) -> CausalDirections:
    """S17: Which causal direction does an additive-noise test favour?

    Returns
    -------
    CausalDirections
        Tests of S15, of S16, and of users' mean relative uncertainty against their exploration rate.

    Raises
    ------
    Unsupported
        If the log has neither 20 markets nor 20 users with ratings and repeat choices.
    """

    def infer_market_direction(
        analyse: Callable[[Study], MarketCorrelation], cause: str, effect: str
    ) -> DirectionTest:
        result = analyse(study)
        return infer_direction(
            np.array(result.x), np.array(result.y), cause=cause, effect=effect, rng=study.create_rng()
        )

    tests = {
        "environment": run_if_supported(infer_market_direction, environment, "mean rating", "share explored"),
        "predictability": run_if_supported(
            infer_market_direction, predictability, "predictability", "rating of first tries"
        ),
        "uncertainty": run_if_supported(_infer_user_direction, study),
    }
    links = {name: test for name, test in tests.items() if test}
    require_data(links, f"{_MIN_UNITS} markets or {_MIN_UNITS} users with ratings and repeat choices")
    return CausalDirections(links)


def infer_direction(
    x: Floats, y: Floats, *, cause: str, effect: str, rng: np.random.Generator
) -> DirectionTest:
    """Fit a GAM in each direction, and test its residuals for independence of its predictor."""
    rows = rng.permutation(np.flatnonzero(find_complete_rows(x, y)))[:MAX_UNITS]
    x = compute_z_scores(x[rows])
    y = compute_z_scores(y[rows])
    require_data(
        len(rows) >= _MIN_UNITS and min(len(np.unique(x)), len(np.unique(y))) >= 10,
        f"{_MIN_UNITS} markets or users with 10 distinct values",
    )
    forward = _test_residual_independence(x, y, rng)
    backward = _test_residual_independence(y, x, rng)
    independent = forward.p >= 0.05, backward.p >= 0.05
    favours = {(True, False): "forward", (False, True): "backward"}.get(independent, "neither")
    return DirectionTest(cause, effect, units=len(rows), forward=forward, backward=backward, favours=favours)


def _infer_user_direction(study: Study) -> DirectionTest:
    study.require_repeats()
    table = study.table
    rows = table.free & (np.bincount(table.user, table.free) >= _MIN_USER_CHOICES)[table.user]
    x, y = (
        compute_group_means(np.where(rows, values, np.nan), table.user)
        for values in (table.relative_uncertainty, table.explored)
    )
    return infer_direction(
        x, y, cause="relative uncertainty", effect="share explored", rng=study.create_rng()
    )


def _test_residual_independence(x: Floats, y: Floats, rng: np.random.Generator) -> IndependenceTest:
    splines = BSplines(x[:, None], df=[6], degree=[3], knot_kwds=[{"spacing": "equal"}])
    residuals = GLMGam(y, np.ones((len(y), 1)), smoother=splines, alpha=[0.01]).fit().resid_response
    x_kernel = _compute_centred_kernel(x)
    residual_kernel = _compute_centred_kernel(residuals)
    observed = np.vdot(x_kernel, residual_kernel)
    orders = (rng.permutation(len(x)) for _ in range(_HSIC_PERMUTATIONS))
    extreme_count = sum(np.vdot(x_kernel, residual_kernel[order][:, order]) >= observed for order in orders)
    return IndependenceTest(
        hsic=float(observed) / len(x) ** 2,
        p=(int(extreme_count) + 1) / (_HSIC_PERMUTATIONS + 1),
        x=x.tolist(),
        residuals=residuals.tolist(),
    )


def _compute_centred_kernel(values: Floats) -> Floats:
    """Return the centred RBF kernel matrix, with the median distance as its bandwidth."""
    squared_distances = pdist(values[:, None], "sqeuclidean")
    kernel = np.exp(
        -squareform(squared_distances) / (2 * np.median(squared_distances[squared_distances > 0]))
    )
    return np.asarray(KernelCenterer().fit_transform(kernel), np.float32)


def _correlate_rows(predicted: Floats, observed: Floats) -> Floats:
    """Return Pearson's r of each pair of rows, or 0 where a row is constant up to rounding error."""
    x, y = (values - values.mean(axis=1, keepdims=True) for values in (predicted, observed))
    norms = np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))
    return np.asarray(np.vecdot(x, y) / np.where(norms > 1e-9 * np.vecdot(y, y), norms, np.inf))


def _require_markets(study: Study) -> None:
    count = len(np.unique(study.table.market[study.table.market >= 0]))
    require_data(count >= _MIN_MARKETS, f"{_MIN_MARKETS} markets (the column market); the log has {count}")


def _compute_market_means(study: Study, values: Floats) -> Floats:
    return compute_group_means(values, study.table.market + 1, len(study.log.markets) + 1)[1:]


def _correlate_markets(study: Study, x: Floats, y: Floats) -> MarketCorrelation:
    log = study.log
    by_market = pd.DataFrame({"item": log.item, "user": log.user}).groupby(study.table.market)
    markets = range(len(log.markets))
    volume = np.asarray(by_market.size().reindex(markets), np.float64)
    distinct_counts = by_market.nunique().reindex(markets)
    included = find_complete_rows(x, y) & (volume >= _MIN_MARKET_CHOICES)
    require_data(
        included.sum() >= _MIN_MARKETS, f"{_MIN_MARKETS} markets with {_MIN_MARKET_CHOICES} choices each"
    )
    candidates: dict[str, Floats] = {}
    if (price := study.get_role_values("price")) is not None:
        candidates["price"] = _compute_market_means(study, price)
    candidates["volume"] = volume
    rating_counts = volume * _compute_market_means(study, np.isfinite(log.rating).astype(np.float64))
    for unit in ("item", "user"):
        candidates[f"ratings per {unit}"] = rating_counts / distinct_counts[unit].to_numpy()
    covariates = {
        name: values[included]
        for name, values in candidates.items()
        if np.isfinite(values[included]).all() and has_variation(values[included])
    }
    x = x[included]
    y = y[included]
    return MarketCorrelation(
        markets=list(log.markets[included]),
        x=x.tolist(),
        y=y.tolist(),
        r=estimate_partial_correlation(x, y, []),
        partial=run_if_supported(estimate_partial_correlation, x, y, list(covariates.values())),
        given=list(covariates),
    )
