"""Counter-based random values, which depend on a key and not on the order or batching of the work."""

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints
from explorank.models.keys import hash_id

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_to_bits(seed: Ints, counter: Ints | int) -> Ints:
    """Return the 64-bit SplitMix64 output for each (`seed`, `counter`) pair. The arguments broadcast."""
    bits: Ints = seed + (np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def hash_to_uniform(seed: Ints, counter: Ints | int) -> Floats:
    """Return a uniform value in [0, 1) for each (`seed`, `counter`) pair."""
    return np.asarray((hash_to_bits(seed, counter) >> np.uint64(11)).view(np.int64) * 2.0**-53)


def compute_event_seeds(log: EventLog, seed: int) -> Ints:
    """Derive a seed for each event from its user, its episode and its position in the history."""
    episode_keys = np.array([*map(hash_id, log.episodes), 0], np.uint64)
    history_seeds = hash_to_bits(hash_to_bits(log.user_keys, seed)[log.user], episode_keys[log.episode])
    return hash_to_bits(history_seeds, log.position)
