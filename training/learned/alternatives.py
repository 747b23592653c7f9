"""Importance sampling of the alternatives to a choice.

A uniform sample of a large set rarely holds the items that compete for the top ranks. Likely items are
therefore added, and every candidate's utility is corrected by minus the log of its inclusion probability,
which keeps the fit consistent for the full set (McFadden 1978).
"""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from explorank.data.logs.ragged import concatenate_ranges
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.learned.past import MAX_PAST_CHOICES
from explorank.models.population.transitions import get_targets, get_weights
from explorank.training.learned.population import EventPopulations, PopulationReplay
from explorank.training.replay.batch import Batch, CandidateSets
from explorank.training.replay.candidate_sets import MarketCandidateSets
from explorank.training.replay.hashed_random import hash_to_uniform
from explorank.training.replay.trials import Trials

_POPULARITY_LAGS = np.arange(1, 2000, 5)  # a sample of all users' latest choices
_SOURCE_COUNT = 3
_OWN_CHOICE_WEIGHTS = 0.995 ** np.arange(MAX_PAST_CHOICES)  # newest first
_MIN_REPEAT_SHARE = 0.1  # of the proposal, so that a fit sees how rarely users repeat
_BLOCK_CHOICES = 64
# One 64-bit integer packs a choice's index, a slot and a weight, so that one sort groups the weights.
_SLOT_BITS = 28
_WEIGHT_BITS = 26
_CERTAIN = 1 << 19  # the weight of one expected draw

# A choice's draw does not depend on the training users, so all fits share it: the proposed slots, then
# the weights of all candidates. The keys identify a log and its seed, the two sample sizes, and the event.
_draws_by_log: WeakKeyDictionary[MarketCandidateSets, dict[tuple[int, int], dict[int, Ints]]] = (
    WeakKeyDictionary()
)


class WeightedBatch(NamedTuple):
    """A batch, and minus the log inclusion probability of each candidate; broadcasts to (B, S, M)."""

    batch: Batch
    log_weight: Floats


class _Proposals(NamedTuple):
    """The inclusion probability of each slot at each of B choices, where it is positive."""

    keys: Ints  # sorted: the index of the choice, then the slot
    weights: Ints  # the probabilities, in units of 1 / `_CERTAIN`

    def draw_slots(self, offsets: Floats, count: int) -> Ints:
        """Return a systematic sample (B, `count`), padded with 0, from uniform `offsets`."""
        cumulative: Ints = np.append(0, self.weights.cumsum())
        bounds: Ints = cumulative[self.keys.searchsorted(np.arange(len(offsets) + 1) << _SLOT_BITS)]
        starts: Ints = bounds[:-1] + (offsets * _CERTAIN).astype(np.int64)
        points: Ints = starts[:, None] + _CERTAIN * np.arange(count)
        drawn: Ints = self.keys[cumulative.searchsorted(points, side="right").clip(max=len(self.keys)) - 1]
        slots: Ints = np.where(points < bounds[1:, None], drawn & (2**_SLOT_BITS - 1), 0)
        return slots

    def get_weights(self, slots: Ints) -> Ints:
        """Return the `weights` of `slots` (B, n)."""
        queries: Ints = np.arange(len(slots))[:, None] << _SLOT_BITS | slots
        indices: Ints = self.keys.searchsorted(queries).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indices] == queries, self.weights[indices], 0)


def add_likely_items(
    trials: Trials, population: PopulationReplay, batch: Batch, *, count: int
) -> WeightedBatch:
    """Add up to `count` items to each candidate set of `batch`, which is a uniform sample."""
    log = batch.log
    events = batch.trials.ravel()
    distinct, inverse = np.unique(trials.market_sets.set_index[events], return_inverse=True)
    full_sizes = (trials.market_sets.get_rows(distinct) >= 0).sum(axis=1)[inverse]
    if full_sizes.max() <= batch.shape[2]:
        return WeightedBatch(batch, np.zeros(1))
    set_index = np.broadcast_to(batch.candidates.set_index, batch.trials.shape).ravel()
    sampled = batch.candidates.rows[set_index]
    market = batch.candidates.market[set_index]

    sampled_slots = population.item_slots[log.items.item[sampled]]
    proposed_slots = np.zeros((len(events), count), np.intp)
    probabilities = np.zeros((len(events), count + sampled.shape[1]))
    draws = _draws_by_log.setdefault(trials.market_sets, {}).setdefault((count, sampled.shape[1]), {})
    scored: Ints = np.flatnonzero(batch.scored)
    missing = np.array([index for index in scored.tolist() if events[index] not in draws], np.intp)
    for start in range(0, len(missing), _BLOCK_CHOICES):
        block = missing[start : start + _BLOCK_CHOICES]
        proposals = _build_proposals(population.select_events(events[block]), events[block], count)
        slots = proposals.draw_slots(
            hash_to_uniform(log.user_keys[log.user[events[block]]], events[block]), count
        )
        weights = proposals.get_weights(np.hstack([slots, sampled_slots[block]]))
        draws.update(zip(events[block].tolist(), np.hstack([slots, weights], dtype=np.int32), strict=True))
    drawn: Ints = np.array([draws[event] for event in events[scored].tolist()])
    proposed_slots[scored] = drawn[:, :count]
    probabilities[scored] = drawn[:, count:] / _CERTAIN
    uniform_probability = ((sampled >= 0).sum(axis=1) - 1).clip(1) / (full_sizes - 1).clip(1)
    log_weight = -np.log(1 - (1 - probabilities) * (1 - uniform_probability[:, None]))

    proposed, is_available = log.items.find_versions(
        population.slot_items[proposed_slots],
        log.time[events, None],
        log.episode[events, None],
        market[:, None],
    )
    # The item of a slot may be unlisted, and occur only in another partition.
    is_available &= population.item_slots[log.items.item[proposed]] == proposed_slots
    rows = np.concatenate([np.where(is_available & (proposed_slots > 0), proposed, -1), sampled], axis=1)
    order, is_dropped = _sort_distinct_items(np.where(rows < 0, -1, log.items.item[rows]))
    candidates = CandidateSets(
        log,
        rows=np.where(is_dropped, -1, np.take_along_axis(rows, order, axis=1)),
        market=market,
        set_index=np.arange(len(rows)).reshape(batch.trials.shape),
    )
    extended = replace(batch, candidates=candidates)
    return WeightedBatch(extended, np.take_along_axis(log_weight, order, axis=1).reshape(extended.shape))


def _build_proposals(view: EventPopulations, events: Ints, count: int) -> _Proposals:
    """Propose `count` slots by recent popularity, by transitions and by the user's own choices."""
    replay = view.replay
    log = replay.log
    choices = np.arange(len(events))

    def pack_weights(owners: Ints, slots: Ints, masses: Floats, draw_counts: Floats) -> Ints:
        """Divide each choice's expected `draw_counts` among its `slots`, in proportion to `masses`."""
        scales: Floats = _CERTAIN * draw_counts / (np.bincount(owners, masses, len(events)) + 1e-9)
        weights: Floats = masses * scales[owners]
        return (owners << _SLOT_BITS | slots) << _WEIGHT_BITS | weights.astype(np.int64)

    lengths: Ints = np.minimum(log.position[events], MAX_PAST_CHOICES)
    owners: Ints = choices.repeat(lengths)
    ages: Ints = concatenate_ranges(np.zeros_like(lengths), lengths)
    own_events: Ints = events[owners] - 1 - ages
    own_slots: Ints = replay.item_slots[log.item[own_events]]
    repeat_shares: Floats = np.bincount(owners, ~log.explored[own_events], len(events)) / lengths.clip(1)
    own_shares: Floats = _MIN_REPEAT_SHARE + 3 * repeat_shares
    draw_counts: Floats = count / np.where(lengths, 2 + own_shares, 1)  # of a share of 1
    parts = [
        np.zeros(1, np.int64),  # so that there is always a key
        pack_weights(owners, own_slots, _OWN_CHOICE_WEIGHTS[ages], draw_counts * own_shares),
    ]

    positions: Ints = view.positions[:, None] - _POPULARITY_LAGS
    is_earlier: Mask = positions >= 0
    popular_slots: Ints = replay.stream.slots[positions[is_earlier]]
    popular_owners: Ints = choices.repeat(is_earlier.sum(axis=1))
    parts.append(pack_weights(popular_owners, popular_slots, np.ones(len(popular_slots)), draw_counts))

    is_source: Mask = ages < _SOURCE_COUNT
    if rows := view.list_transition_rows(owners[is_source], own_slots[is_source]):
        entries: Ints = np.concatenate(rows)
        entry_owners: Ints = owners[is_source].repeat(2).repeat(list(map(len, rows)))
        near_weights = get_weights(entries, is_near=True)
        near_weights *= np.sqrt(near_weights)
        parts.append(pack_weights(entry_owners, get_targets(entries), near_weights, draw_counts))

    packed: Ints = np.concatenate(parts)
    packed.sort()
    keys: Ints = packed >> _WEIGHT_BITS
    ends: Ints = np.flatnonzero(np.append(keys[1:] != keys[:-1], True))
    cumulative: Ints = np.cumsum(packed & (2**_WEIGHT_BITS - 1))
    weights: Ints = np.diff(cumulative[ends], prepend=0).clip(max=_CERTAIN)
    keys = keys[ends]
    weights[keys & (2**_SLOT_BITS - 1) == 0] = 0  # slot 0 stands for any unknown item
    return _Proposals(keys, weights)


def _sort_distinct_items(items: Ints) -> tuple[Ints, Mask]:
    """The columns that sort each row of `items`, with duplicates and −1 last; and a mask of those."""
    order = items.argsort(axis=1, kind="stable")
    items = np.take_along_axis(items, order, axis=1)
    is_dropped = np.diff(items, axis=1, prepend=-1) == 0
    kept_first = is_dropped.argsort(axis=1, kind="stable")[:, : (~is_dropped).sum(axis=1).max()]
    return np.take_along_axis(order, kept_first, axis=1), np.take_along_axis(is_dropped, kept_first, axis=1)
