"""The global optimum of a likelihood that is concave in θ but not in x, for G groups at once.

x holds the logarithms of n nonlinear parameters, relative to their initial values. At each x,
`maximise_likelihood` gives the exact best θ. That profile likelihood can have several local maxima, so it is
evaluated on a grid along each axis of x, and its highest maxima are refined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.newton import Bounds, Likelihood, QuadraticApproximation, maximise_likelihood

# The likelihood of θ for at least the groups in the mask, given each group's x (G, n).
type Objective = Callable[[Floats, Mask], Likelihood]

# Tolerances and thresholds, in log-likelihood.
_GRID_TOLERANCE = 2e-3
_REFINEMENT_TOLERANCE = 1e-4
_FINAL_TOLERANCE = 1e-9
_MIN_REFINEMENT_GAIN = 4e-3
_REFINEMENT_MARGIN = 0.2  # a lower maximum is refined too if it could come within this of the best

_MAX_LOCAL_MAXIMA = 3
_MAX_REFINEMENTS = 30
_GOLDEN_SECTION = 0.381966
_MAX_JOINT_ITERATIONS = 15
_JOINT_DAMPING = 0.1  # added to the curvature of x, so that a step along a plateau stays short


class ProfilePoint(NamedTuple):
    """Each group's best θ at its `x` (G, n). The value is −inf for a group that was not evaluated."""

    x: Floats
    approximation: QuadraticApproximation


@dataclass(frozen=True)
class Optimum:
    """Each group's best point, and the evaluations along each axis of x, which give the intervals."""

    point: Floats  # (G, P + n): θ, then x
    value: Floats  # (G,)
    scans: Sequence[Sequence[ProfilePoint]] = ()


def scan_profile(objective: Objective, start: Floats, grids: Sequence[Floats], bounds: Bounds) -> Optimum:
    """Return a starting point for a finer search: the best of every other point of each grid, in turn."""
    x = np.tile([grid[_find_middle(grid)] for grid in grids], (len(start), 1))
    theta = start
    profiles = []
    for axis, grid in enumerate(grids):
        profiles.append(_Profile(objective, bounds, x=x, theta=theta, axis=axis))
        x, theta = _search_axis(profiles[-1], grid[_find_middle(grid) % 2 :: 2], refine=False)
    return Optimum(np.hstack([theta, x]), profiles[-1].best.value, [each.evaluations for each in profiles])


def search_profile(objective: Objective, start: Floats, grids: Sequence[Floats], bounds: Bounds) -> Optimum:
    """Search each axis of x over its sorted grid in turn, from x = 0 and θ = `start` (G, P).

    With several axes, `scan_profile` comes first, and the result is a starting point for `maximise_jointly`.
    """
    x = np.tile([grid[_find_middle(grid)] for grid in grids], (len(start), 1))
    theta = start
    if len(grids) > 1:
        theta, x = np.hsplit(scan_profile(objective, start, grids, bounds).point, [start.shape[1]])
    scans = []
    for axis, grid in enumerate(grids):
        profile = _Profile(objective, bounds, x=x, theta=theta, axis=axis)
        x, theta = _search_axis(profile, grid, refine=True)
        scans.append(profile.evaluations)
    best = maximise_likelihood(objective(x, np.ones(len(x), bool)), theta, bounds, _FINAL_TOLERANCE)
    return Optimum(np.hstack([best.theta, x]), best.value, scans)


def maximise_jointly(
    likelihood: Likelihood, optimum: Optimum, bounds: Bounds, *, axis_count: int, tolerance: float
) -> Optimum:
    """Search from `optimum` to the nearest maximum in (θ, x), by Fisher scoring."""
    size = optimum.point.shape[1]
    damping = np.diag(_JOINT_DAMPING * (np.arange(size) >= size - axis_count))

    def evaluate_damped(point: Floats, groups: Mask) -> QuadraticApproximation:
        approximation = likelihood(point, groups)
        return replace(approximation, curvature=approximation.curvature + damping)

    best = maximise_likelihood(
        evaluate_damped, optimum.point, bounds, tolerance, max_iterations=_MAX_JOINT_ITERATIONS
    )
    return Optimum(best.theta, best.value, optimum.scans)


def _find_middle(grid: Floats) -> int:
    return int(np.abs(grid).argmin())


def _search_axis(profile: _Profile, grid: Floats, *, refine: bool) -> tuple[Floats, Floats]:
    """Return each group's best x (G, n) along the profile's axis, and its θ."""
    group_count = len(profile.best_x)
    middle = _find_middle(grid)
    on_grid: dict[int, QuadraticApproximation] = {}
    for index in (*range(middle, len(grid)), *range(middle - 1, -1, -1)):
        neighbour = on_grid.get(index - 1 if index > middle else index + 1, profile.best)
        on_grid[index] = profile.maximise_theta(
            np.full(group_count, grid[index]), neighbour.theta, _GRID_TOLERANCE
        )
    values = np.stack([on_grid[index].value for index in range(len(grid))], axis=1)
    thetas = np.stack([on_grid[index].theta for index in range(len(grid))], axis=1)
    if refine:
        groups = np.arange(group_count)
        for indices, exists in _find_local_maxima(values):
            bracket = (indices + np.array([[-1], [0], [1]])).clip(0, len(grid) - 1)
            _refine_maximum(
                profile,
                x=grid[bracket],
                y=values[groups, bracket],
                theta=thetas[groups, indices],
                active=exists,
            )
    # If the best x is indistinguishable from the middle or the lower end of the grid, report that point.
    is_flat = np.ptp(values, axis=1) < _REFINEMENT_TOLERANCE
    at_lower_end = (profile.best_x < grid[middle]) & (
        profile.best.value - values[:, 0] < _REFINEMENT_TOLERANCE
    )
    x = np.where(is_flat, grid[middle], np.where(at_lower_end, grid[0], profile.best_x))
    theta = np.where(at_lower_end[:, None], thetas[:, 0], profile.best.theta)
    return profile.replace_axis(x), np.where(is_flat[:, None], thetas[:, middle], theta)


class _Profile:
    """The profile likelihood along one axis through `x`. It records each evaluation and the best."""

    def __init__(self, objective: Objective, bounds: Bounds, *, x: Floats, theta: Floats, axis: int) -> None:
        self._objective = objective
        self._bounds = bounds
        self._origin = x
        self._axis = axis
        self.evaluations: list[ProfilePoint] = []
        self.best_x: Floats = x[:, axis]
        self.best = QuadraticApproximation(
            theta=theta,
            value=np.full(len(theta), -np.inf),
            gradient=np.zeros_like(theta),
            curvature=np.zeros((*theta.shape, theta.shape[1])),
        )

    def replace_axis(self, x: Floats) -> Floats:
        point = self._origin.copy()
        point[:, self._axis] = x
        return point

    def maximise_theta(
        self, x: Floats, start: Floats, tolerance: float, groups: Mask | None = None
    ) -> QuadraticApproximation:
        groups = np.ones(len(x), bool) if groups is None else groups
        point = self.replace_axis(x)
        likelihood = self._objective(point, groups)
        result = maximise_likelihood(likelihood, start, self._bounds, tolerance, groups=groups)
        result = replace(result, value=np.where(groups, result.value, -np.inf))
        improved = result.value > self.best.value
        self.best_x = np.where(improved, x, self.best_x)
        self.best = result.merge_groups(improved, self.best)
        self.evaluations.append(ProfilePoint(point, result))
        return result


def _find_local_maxima(values: Floats) -> list[tuple[Ints, Mask]]:
    """Return the local maxima of `values` (G, grid), highest first: each group's index, and if it exists."""
    padded = np.pad(values, ((0, 0), (1, 1)), mode="reflect")
    left = padded[:, :-2]
    right = padded[:, 2:]
    prominence = values - np.minimum(left, right)
    is_maximum = (values >= left) & (values >= right) & (prominence > _REFINEMENT_TOLERANCE)
    order = np.where(is_maximum, -values, np.inf).argsort(axis=1, kind="stable")[:, :_MAX_LOCAL_MAXIMA].T
    return [(indices, is_maximum[np.arange(len(indices)), indices]) for indices in order]


def _refine_maximum(profile: _Profile, *, x: Floats, y: Floats, theta: Floats, active: Mask) -> None:
    """Shrink the bracket `x` (3, G), whose middle point has the best value `y`, as in Brent's method."""
    parabola_fits = np.ones(len(active), bool)  # whether the last parabola predicted its point
    for _ in range(_MAX_REFINEMENTS):
        left_width = x[1] - x[0]
        right_width = x[2] - x[1]
        left_slope = (y[1] - y[0]) / left_width.clip(1e-12)
        right_slope = (y[1] - y[2]) / right_width.clip(1e-12)
        at_end = np.minimum(left_width, right_width) == 0
        # Concavity bounds the remaining gain.
        end_gain = y[1] - np.minimum(y[0], y[2])
        inner_gain = np.maximum(left_slope * right_width, right_slope * left_width)
        max_gain = np.where(at_end, end_gain, inner_gain)
        active = (
            active
            & (max_gain > _MIN_REFINEMENT_GAIN)
            & (y[1] + max_gain + _REFINEMENT_MARGIN > profile.best.value)
            & (left_width + right_width > np.where(at_end, 0.03, 1e-4))
        )
        if not active.any():
            return
        wider_side = np.where(right_width > left_width, right_width, -left_width)
        curvature = ((left_slope + right_slope) / (left_width + right_width).clip(1e-12)).clip(1e-300)
        vertex = (left_slope / curvature - left_width) / 2
        # A point very close to the middle one would add little information.
        step = np.where(np.abs(vertex) < 0.05 * np.abs(wider_side), 0.05 * wider_side, vertex)
        step = np.where(parabola_fits & ~at_end, step, _GOLDEN_SECTION * wider_side) * active
        result = profile.maximise_theta(x[1] + step, theta, _REFINEMENT_TOLERANCE, groups=active)
        predicted = y[1] + curvature * step * (2 * vertex - step)
        allowed_error = 0.3 * np.abs(predicted - y[1]) + 10 * _REFINEMENT_TOLERANCE
        parabola_fits = np.abs(result.value - predicted) < allowed_error
        improved = result.value > y[1]
        moved_right = step > 0
        theta = np.where(improved[:, None], result.theta, theta)
        for bracket, new in ((x, x[1] + step), (y, result.value)):
            new_end = np.where(improved, bracket[1], new)
            bracket[0] = np.where(active & (improved == moved_right), new_end, bracket[0])
            bracket[2] = np.where(active & (improved != moved_right), new_end, bracket[2])
            bracket[1] = np.where(improved, new, bracket[1])
