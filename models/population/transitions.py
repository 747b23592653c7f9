"""Sparse item-to-item transition counts.

A *slot* is an item's index in the statistics, and slot 0 stands for any unknown item. The row of a source
item is an array of 32-bit *entries*. An entry packs a target slot and two logarithmically quantised weights:
how often the target followed the source (*after*), and how often it came before or after it (*near*).
"""

from collections.abc import Sequence

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask

TRANSITION_WINDOW = 20  # the largest distance, in one user's choices, at which two choices form a pair
MAX_RECENT_ENTRIES = 512  # for each source, in addition to those of the snapshot
MAX_SLOTS = 1 << 20

_LEVEL_BITS = 6
_CODE_BITS = 2 * _LEVEL_BITS
_LEVELS = np.append(0, 2 ** (np.arange(2**_LEVEL_BITS - 1) / 4 - 4.5)).astype(np.float32)
_LEVEL_BOUNDS = np.sqrt(_LEVELS[1:] * _LEVELS[:-1])
# The after weights (row 0) and the near weights (row 1), by an entry's low bits.
_WEIGHTS_BY_CODE = np.array([_LEVELS.repeat(len(_LEVELS)), np.tile(_LEVELS, len(_LEVELS))], np.float64)
_WEIGHT_PAIRS_BY_CODE = (_WEIGHTS_BY_CODE[0] + 1j * _WEIGHTS_BY_CODE[1]).astype(np.complex64)
_PRIOR_MASS = (5.0, 20.0)  # added to a row's total weight, which shrinks the shares of a rare source
_ZERO_ENTRY = np.zeros(1, np.uint32)  # has no weight; keeps the start of an empty last row in range
_SHARE_SCALE = 1e4  # a share well below its inverse counts as 0


def pack_entries(targets: Ints, after: Floats | float, near: Floats) -> Ints:
    """Return the entries with these target slots and weights."""
    codes = _LEVEL_BOUNDS.searchsorted(after) << _LEVEL_BITS | _LEVEL_BOUNDS.searchsorted(near)
    return targets.astype(np.uint32) << _CODE_BITS | codes.astype(np.uint32)


def get_targets(entries: Ints) -> Ints:
    """Return the target slot of each entry."""
    return (entries >> _CODE_BITS).astype(np.intp)


def get_weights(entries: Ints, *, is_near: bool) -> Floats:
    """Return the near weight or the after weight of each entry."""
    return np.asarray(_WEIGHTS_BY_CODE[int(is_near)].take(entries & (2**_CODE_BITS - 1)))


def build_entries(chosen: Ints, earlier: Ints, lags: Ints) -> tuple[Ints, Ints]:
    """Return the source slots and the entries, each (pairs, 2), of pairs of one user's choices.

    `lags` is 0 where `earlier` is the choice just before `chosen`. A pair has one entry in each item's row.
    """
    all_lags = np.arange(TRANSITION_WINDOW)
    no_targets = np.zeros(TRANSITION_WINDOW, np.uint32)
    codes = [pack_entries(no_targets, after, 0.9**all_lags) for after in (1 / (1 + all_lags), 0.0)]
    targets = np.column_stack([chosen, earlier]).astype(np.uint32)
    return targets[:, ::-1], targets << _CODE_BITS | np.column_stack(codes)[lags]


def score_transitions(
    rows: Sequence[Ints], source_weights: Sequence[tuple[bool, Floats]], targets: Ints, slot_count: int
) -> Floats:
    """Return the log share of the sources' transitions that lead to each of `targets` (N,), shape (V, N).

    `rows` holds two arrays for each source: its snapshot entries and its recent entries. Each of the V
    variants in `source_weights` says whether it reads the near weights, and weights the leading sources.
    """
    entries = np.concatenate([*rows, _ZERO_ENTRY])
    ends = np.cumsum([0, *map(len, rows)])[::2]
    lengths = ends[1:] - ends[:-1]
    entry_targets = get_targets(entries)
    weights_by_kind: dict[bool, tuple[Floats, Floats]] = {}
    scores = np.empty((len(source_weights), len(targets)), np.float32)
    for variant, (is_near, weights) in enumerate(source_weights):
        if is_near not in weights_by_kind:
            values = get_weights(entries, is_near=is_near)
            # The sum of an empty row is arbitrary, and unused.
            weights_by_kind[is_near] = values, np.add.reduceat(values, ends[:-1]) + _PRIOR_MASS[is_near]
        values, masses = weights_by_kind[is_near]
        source_count = min(len(weights), len(lengths))
        end = ends[source_count]
        factors = weights[:source_count] / masses[:source_count]
        values = values[:end] * factors.repeat(lengths[:source_count])
        scores[variant] = np.bincount(entry_targets[:end], values, slot_count).take(targets)
    return _to_log_shares(scores)


def score_sparse_transitions(
    rows: Sequence[Ints],
    source_weights: Sequence[tuple[bool, Floats]],
    *,
    is_source: Mask,
    targets: Ints,
    slot_count: int,
) -> Floats:
    """Like `score_transitions`, for B choices with few `targets` (B, N) each. The shape is (B, V, N).

    `rows` are those of the true entries of `is_source` (B, W), and the weights have the shape (B, ≤ W). Only
    the entries that lead to a target are summed.
    """
    choice_count, target_count = targets.shape
    entries: Ints = np.concatenate([*rows, _ZERO_ENTRY]).astype(np.intp)
    ends: Ints = np.cumsum([0, *map(len, rows)])[::2]
    weight_pairs = _WEIGHT_PAIRS_BY_CODE.take(entries & (2**_CODE_BITS - 1))
    masses = np.zeros(is_source.shape, np.complex64)
    masses[is_source] = np.add.reduceat(weight_pairs, ends[:-1])

    choice_offsets: Ints = np.arange(choice_count) * slot_count
    target_keys: Ints = choice_offsets[:, None] + targets
    columns = np.zeros(choice_count * slot_count, np.uint16)  # 0 for a slot that is no target
    columns[target_keys] = np.arange(1, target_count + 1)
    (source_cells,) = is_source.ravel().nonzero()
    entry_keys: Ints = choice_offsets[source_cells // is_source.shape[1]].repeat(np.diff(ends))
    entry_keys += entries[:-1] >> _CODE_BITS
    entry_columns: Ints = columns.take(entry_keys)
    (matches,) = (entry_columns != 0).nonzero()
    match_counts: Ints = np.diff(matches.searchsorted(ends))
    cells: Ints = (source_cells * target_count - 1).repeat(match_counts) + entry_columns[matches]

    matched_pairs = weight_pairs[matches]
    sums_by_kind: dict[bool, Floats] = {}
    scores = np.empty((choice_count, len(source_weights), target_count), np.float32)
    for variant, (is_near, weights) in enumerate(source_weights):
        select_kind = np.imag if is_near else np.real
        if is_near not in sums_by_kind:
            sums: Floats = np.bincount(cells, select_kind(matched_pairs), is_source.size * target_count)
            sums_by_kind[is_near] = sums.astype(np.float32).reshape(*is_source.shape, target_count)
        sources = slice(min(weights.shape[1], is_source.shape[1]))
        factors: Floats = weights[:, sources] / (select_kind(masses)[:, sources] + _PRIOR_MASS[is_near])
        scores[:, variant] = np.vecmat(factors, sums_by_kind[is_near][:, sources])
    # Targets with the same slot share one column.
    target_columns: Ints = columns[target_keys][:, None] - 1
    return _to_log_shares(np.take_along_axis(scores, target_columns, axis=2))


def _to_log_shares(shares: Floats) -> Floats:
    shares *= _SHARE_SCALE
    shares += 1
    return np.log(shares, out=shares)
