"""The candidates at each event: the items available in its market, its logged choice set, or a sample."""

from dataclasses import replace

import numpy as np
import pandas as pd

from explorank.data.logs.catalogue import LogCatalogue
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.ragged import RaggedArray
from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.replay.hashed_random import hash_to_uniform

AVERAGE_ITEM = "(average)"

_MAX_TABLE_ENTRIES = 1 << 23  # sets that fit are precomputed; larger ones are computed on demand
_BLOCK_ENTRIES = 1 << 19


class MarketCandidateSets:
    """The candidate sets of a log. Events with the same market, episode and catalogue period share one.

    A set is an array of catalogue rows, sorted by item and padded with −1.
    """

    def __init__(self, log: EventLog) -> None:
        items = log.items
        self.log = log
        self.market = _infer_event_markets(log)
        episode = log.episode if (items.episode >= 0).any() else 0
        key = items.get_period(log.time) * (len(log.markets) + 1) + self.market + 1
        self.set_index: Ints = pd.factorize(key * (len(log.episodes) + 1) + episode)[0]  # of each event
        self.example_event = np.empty(self.set_index.max() + 1, np.intp)  # of each set
        self.example_event[self.set_index] = np.arange(len(log))
        self._market_items = _list_market_items(items, len(log.markets))
        self.sizes = self._market_items.lengths[self.market[self.example_event] + 1]  # upper bounds
        self.table: Ints | None = None
        if len(self.sizes) * self.sizes.max() <= _MAX_TABLE_ENTRIES:
            self.table = self.get_rows(np.arange(len(self.sizes)))
            self.sizes = (self.table >= 0).sum(axis=1)

    def get_rows(self, set_indices: Ints) -> Ints:
        """Return the catalogue rows (len(set_indices), M) of these sets."""
        width = int(self.sizes[set_indices].max(initial=1))
        if self.table is not None:
            return self.table[set_indices, :width]
        log = self.log
        rows = np.full((len(set_indices), width), -1)
        block_size = max(_BLOCK_ENTRIES // width, 1)
        for start in range(0, len(set_indices), block_size):
            block = slice(start, start + block_size)
            events = self.example_event[set_indices[block], None]
            items = self._market_items.to_padded(self.market[events[:, 0]] + 1)
            versions, is_available = log.items.find_versions(
                items.clip(0), log.time[events], log.episode[events], self.market[events]
            )
            rows[block, : items.shape[1]] = _compact_rows(versions, is_available & (items >= 0))
        return rows

    def sample_rows(self, set_indices: Ints, uniforms: Floats) -> Ints:
        """Return the row of each set that a uniform value in [0, 1) selects, or −1 if the set is empty."""
        sampled = np.empty(len(set_indices), np.intp)
        order = np.argsort(set_indices, kind="stable")
        block_size = len(order)
        if self.table is None:
            block_size = max(_BLOCK_ENTRIES // int(self.sizes.max(initial=1)), 1)
        for block in np.split(order, range(block_size, len(order), block_size)):
            distinct, inverse = np.unique(set_indices[block], return_inverse=True)
            rows = self.get_rows(distinct)
            columns = uniforms[block] * (rows >= 0).sum(axis=1)[inverse]
            sampled[block] = rows[inverse, columns.astype(np.intp)]
        return sampled

    def compute_means(self, values: Floats) -> Floats:
        """Average `values` (catalogue rows, d) over each set, ignoring NaN: (sets, d)."""
        means = np.full((len(self.sizes), values.shape[1]), np.nan)
        block_size = max(_BLOCK_ENTRIES // (self.sizes.max(initial=1) * max(values.shape[1], 1)), 1)
        for start in range(0, len(means), block_size):
            rows = self.get_rows(np.arange(start, min(start + block_size, len(means))))
            is_valid = np.isfinite(values[rows]) & (rows >= 0)[..., None]
            counts = is_valid.sum(axis=1)
            sums = values[rows].sum(axis=1, where=is_valid)
            np.divide(sums, counts, out=means[start : start + block_size], where=counts > 0)
        return means


def build_logged_sets(log: EventLog, choice_sets: RaggedArray, *, events: Ints, market: Ints) -> Ints:
    """Return the deduplicated logged choice sets of `events` as catalogue rows (len(events), M)."""
    if log.choice_set_rows is not None:  # catalogue rows are sorted by item
        rows = np.sort(log.choice_set_rows.to_padded(events), axis=1)
        return _compact_rows(rows, rows >= 0)
    items = np.sort(choice_sets.to_padded(events), axis=1)
    is_listed = items >= 0
    is_listed[:, 1:] &= items[:, 1:] != items[:, :-1]
    rows = log.items.find_rows(
        items.clip(0), log.time[events, None], log.episode[events, None], market[:, None]
    )
    return _compact_rows(rows, is_listed)


def sample_columns(
    set_sizes: Ints, chosen: Ints, *, count: int, seeds: Ints, is_stable: bool = False
) -> Ints:
    """Return `chosen` and `count` other columns of each of n sets, sorted and padded with −1: (n, count + 1).

    The other columns are uniform without replacement, and each row depends only on its own seed. With
    `is_stable`, rows with the same seed and set size differ only in their `chosen` and in the last column.
    """
    other_counts: Ints = (set_sizes - 1).clip(0)[:, None]
    is_new: Mask = np.append(True, (seeds[1:] != seeds[:-1]) | (set_sizes[1:] != set_sizes[:-1]))
    sampled: Ints = _draw_distinct(other_counts[is_new], count, seeds[is_new])[is_new.cumsum() - 1]
    if is_stable:
        sampled += sampled >= other_counts
        sampled = np.where(sampled == chosen[:, None], other_counts, sampled)
    else:
        sampled += sampled >= chosen[:, None]
    columns = np.sort(np.column_stack([sampled, chosen]), axis=1)
    return np.where(columns < set_sizes[:, None], columns, -1)


def _draw_distinct(other_counts: Ints, count: int, seeds: Ints) -> Ints:
    """`count` distinct integers below each of `other_counts` (n, 1), padded with larger ones."""
    sampled = np.empty((len(seeds), count), np.intp)
    is_small = other_counts[:, 0] <= 3 * count
    if is_small.any():  # take the prefix of a random permutation
        columns = np.arange(max(int(other_counts[is_small].max()), count))
        keys = np.where(columns < other_counts[is_small], hash_to_uniform(seeds[is_small, None], columns), 2)
        sampled[is_small] = keys.argpartition(count - 1, axis=1)[:, :count]
    (pending,) = (~is_small).nonzero()
    needs_draw = np.ones((len(pending), count), bool)
    draw_count = 0
    while len(pending):  # rejection sampling: redraw each duplicate
        uniforms = hash_to_uniform(seeds[pending, None], draw_count + np.arange(count))
        draws = (uniforms * other_counts[pending]).astype(np.intp)
        previous = sampled[pending]
        draws = np.where(needs_draw, draws, previous)
        draws.sort(axis=1)
        sampled[pending] = draws
        is_duplicate = np.diff(draws, axis=1, prepend=-1) == 0
        has_duplicate = is_duplicate.any(axis=1)
        pending = pending[has_duplicate]
        needs_draw = is_duplicate[has_duplicate]
        draw_count += count
    return sampled


def append_average_item(items: LogCatalogue, market_sets: MarketCandidateSets) -> LogCatalogue:
    """Return the catalogue with one more item, which has a row of mean features for each candidate set."""
    set_count = len(market_sets.sizes)
    means = market_sets.compute_means(np.column_stack([items.features, items.prior_mean]))
    return replace(
        items,
        ids=items.ids.append(pd.Index([AVERAGE_ITEM], dtype=object)),
        item=np.append(items.item, np.full(set_count, len(items.ids))),
        features=np.concatenate([items.features, means[:, :-1]]),
        prior_mean=np.append(items.prior_mean, means[:, -1]),
        valid_from=np.append(items.valid_from, np.full(set_count, -np.inf)),
        valid_to=np.append(items.valid_to, np.full(set_count, np.inf)),
        episode=np.append(items.episode, np.full(set_count, -1)),
        markets=RaggedArray.from_lengths(
            np.append(items.markets.lengths, np.zeros(set_count, int)), items.markets.values
        ),
        listed=np.append(items.listed, np.zeros(set_count, bool)),
        labels=items.labels.reindex(range(len(items.item) + set_count)),
    )


def _infer_event_markets(log: EventLog) -> Ints:
    """An event without a market takes its item's market, if the item has exactly one."""
    markets = log.items.markets
    if not len(markets.values):
        return log.market
    single_market = np.where(markets.lengths == 1, markets.values.take(markets.starts[:-1], mode="clip"), -1)
    return np.where(log.market < 0, single_market[log.item_row], log.market)


def _list_market_items(items: LogCatalogue, market_count: int) -> RaggedArray:
    """The items that were ever available: in any market (list 0), and in market m (list m + 1)."""
    global_items = np.unique(items.item[items.listed & (items.markets.lengths == 0)])
    local_items = pd.Series(items.item[items.markets.list_indices]).groupby(items.markets.values).unique()
    lists = [np.unique(items.item[items.listed])]
    lists += [
        np.union1d(local_items[market], global_items) if market in local_items else global_items
        for market in range(market_count)
    ]
    return RaggedArray.from_lengths(np.array(list(map(len, lists))), np.concatenate(lists))


def _compact_rows(rows: Ints, mask: Mask) -> Ints:
    """Left-align the entries of each row where `mask` is true, and pad with −1."""
    compacted = np.full(rows.shape, -1)
    compacted[np.arange(rows.shape[1]) < mask.sum(axis=1, keepdims=True)] = rows[mask]
    return compacted
