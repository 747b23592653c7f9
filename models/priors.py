"""The prior-mean rule, for the service's tables, the evaluator's logs and the simulators.

An item's m₀ is the first of these that exists:

1. its own prior mean, from the event or else from the catalogue;
2. its entry in the model's `item_means`;
3. the mean of the request's or the event's market;
4. the average of the means of the item's markets;
5. the model's mean for any market.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.model import Model


class MarketCodes(NamedTuple):
    """The markets of many rows, as a ragged array."""

    names: Iterable[str]
    codes: Ints  # indices into `names`, concatenated over the rows
    counts: Ints  # the number of markets of each row

    @classmethod
    def from_names(cls, markets: Iterable[Sequence[str] | None]) -> Self:
        """Encode each row's market names."""
        rows = [names or () for names in markets]
        codes_by_name: dict[str, int] = {}
        codes = [codes_by_name.setdefault(name, len(codes_by_name)) for names in rows for name in names]
        return cls(codes_by_name, np.array(codes, np.intp), np.fromiter(map(len, rows), np.intp, len(rows)))


class PriorTable(NamedTuple):
    """The prior means of a table's rows."""

    means: Floats  # m₀ when no market is given
    depends_on_market: Mask  # whether a given market replaces that value

    def select(
        self,
        rows: Ints | slice,
        market_means: Floats | float | None = None,
        overrides: Floats | None = None,
    ) -> Floats:
        """Return m₀ of `rows`, given their `market_means` and the events' own prior means `overrides`.

        The arguments broadcast, and NaN means that a value is absent.
        """
        means = self.means[rows]
        if market_means is not None:
            means = np.where(
                self.depends_on_market[rows] & (market_means == market_means), market_means, means
            )
        return means if overrides is None else np.where(np.isnan(overrides), means, overrides)


def compute_market_means(model: Model, markets: Iterable[str]) -> Floats:
    """Return the mean of each market and then NaN, so that the market code −1 means no market."""
    return np.array([*map(model.get_market_mean, markets), np.nan])


def build_prior_table(
    model: Model,
    ids: Sequence[str] | NDArray[Any],
    own_means: Floats | None = None,
    markets: MarketCodes | Iterable[Sequence[str] | None] | None = None,
) -> PriorTable:
    """Apply the rule to rows with these item `ids`, `own_means` (NaN: none) and `markets`."""
    row_count = len(ids)
    fixed = own_means
    if model.item_means:
        by_id = np.fromiter(map(model.item_means.get, ids, repeat(np.nan)), np.float64, row_count)
        fixed = by_id if fixed is None else np.where(np.isnan(fixed), by_id, fixed)
    default: Floats | float = model.get_market_mean()
    if markets is not None and isinstance(model.prior_mean, Mapping):
        names, codes, counts = (
            markets if isinstance(markets, MarketCodes) else MarketCodes.from_names(markets)
        )
        totals = np.bincount(
            np.arange(row_count).repeat(counts), compute_market_means(model, names)[codes], row_count
        )
        default = np.where(counts > 0, totals / counts.clip(1), default)
    if fixed is None:
        return PriorTable(np.full(row_count, default), np.ones(row_count, bool))
    depends_on_market = np.isnan(fixed)
    return PriorTable(np.where(depends_on_market, default, fixed), depends_on_market)
