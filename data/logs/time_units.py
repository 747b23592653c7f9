"""Recognises the unit of numeric times by their magnitude, to reject a mixture of units."""

import numpy as np

from explorank.models.arrays import Floats

# The range of each unit: dates from 1900 to 2099, and times since 1970 from 1979 to 2128.
_UNIT_RANGES = {
    "a date in digits": (1.9e7, 2.1e7),
    "seconds since 1970": (3e8, 5e9),
    "milliseconds since 1970": (3e11, 5e12),
    "microseconds since 1970": (3e14, 5e15),
    "nanoseconds since 1970": (3e17, 5e18),
}
_UNITS = list(_UNIT_RANGES)
_BOUNDS = np.ravel(list(_UNIT_RANGES.values()))


def find_time_units(times: Floats) -> dict[str, int]:
    """Return the first index of each unit in `times`, in order of occurrence.

    The result is empty if a time lies between two units, as those of a counter or a stopwatch do.
    """
    (indices,) = (times >= _BOUNDS[0]).nonzero()
    intervals = _BOUNDS.searchsorted(times[indices], side="right")
    (occupied,) = np.bincount(intervals).nonzero()
    if (occupied % 2 == 0).any():
        return {}
    first_indices = {
        _UNITS[interval // 2]: int(indices[(intervals == interval).argmax()]) for interval in occupied
    }
    return dict(sorted(first_indices.items(), key=lambda entry: entry[1]))


def build_interval_sql(time: str) -> str:
    """SQL: a number that is equal for the times that `find_time_units` does not distinguish."""
    cases = " ".join(f"WHEN {time} < {bound} THEN {index}" for index, bound in enumerate(_BOUNDS.tolist()))
    return f"CASE {cases} WHEN NOT isnan({time}) THEN {len(_BOUNDS)} END"


def have_different_units(times: Floats, other_times: Floats) -> bool:
    """Whether two columns count from 1970 in different units."""
    units, other_units = find_time_units(times), find_time_units(other_times)
    return bool(units and other_units and units.keys() != other_units.keys())
