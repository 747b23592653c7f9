"""Reads the column `rating`, in which a number may stand for "not rated"."""

from explorank.data.logs.table import SourceTable
from explorank.models.errors import InputError

_MAX_SCALE_TOP = 100
_MIN_EVIDENT_ZERO_COUNT = 20


def build_rating_sql(
    table: SourceTable, *, missing_rating: float | None, rating_range: tuple[float, float] | None
) -> str:
    """Return the expression of the ratings, which is null for an empty cell and for `missing_rating`."""
    if rating_range and not rating_range[0] < rating_range[1]:
        low, high = rating_range
        raise InputError(
            f"expected the lowest rating, then the highest, got {low:g} and {high:g}", "--rating-range"
        )
    if "rating" not in table:
        return "NULL::DOUBLE"
    value = table.build_number_sql("rating")
    if missing_rating is not None:
        value = f"nullif({value}, '{missing_rating}'::DOUBLE)"
    if rating_range:
        low, high = rating_range
        outside = f"FROM cells WHERE {value} NOT BETWEEN '{low}'::DOUBLE AND '{high}'::DOUBLE"
        row, rating = table.fetch_scalar(f"(min(rowid), arg_min({value}, rowid))", outside)
        if row is not None:
            problem = (
                f"{rating:g} is outside --rating-range {low:g} {high:g}; correct it, or pass "
                f'--missing-rating {rating:g} if it means "not rated"'
            )
            raise table.create_cell_error(row, "rating", problem)
    elif not ("decision_id" in table and "propensity" in table):
        # An export, which has those two columns, leaves an unrated choice empty.
        _reject_zero_sentinel(table, value)
    return value


def _reject_zero_sentinel(table: SourceTable, value: str) -> None:
    """Reject ratings on a scale of whole or half points, below which 0 is implausibly frequent."""
    is_on_scale = f"rating BETWEEN 0 AND {_MAX_SCALE_TOP} AND rating % 0.5 = 0"
    counts_by_rating = table.fetch_scalar(
        f"histogram(CASE WHEN {is_on_scale} THEN rating ELSE -1 END)",
        f"FROM (SELECT {value} AS rating FROM cells) WHERE rating NOT NULL",
    )
    values = sorted(counts_by_rating or ())
    if len(values) < 3 or values[0] != 0 or values[-1] < 3:
        return
    counts = [counts_by_rating[rating] for rating in values]
    zero_count = counts[0]
    # Real scales have few ratings at their low end, and a similar number one point above it.
    is_frequent = zero_count >= max(_MIN_EVIDENT_ZERO_COUNT, sum(counts) / 10)
    is_outlier = is_frequent and values[-1] <= 10 and zero_count > 4 * max(counts[1:3])
    if zero_count >= 3 and (2 * zero_count >= sum(counts) or is_outlier):
        raise InputError(
            f"{zero_count:,} of the {len(table):,} ratings in {table.label} are 0; pass "
            f'--missing-rating 0 if that means "not rated", or --rating-range 0 '
            f"{values[-1]:g} if 0 is a rating"
        )
