"""Samples the choices and candidates of the design, which bounds the fit's time and memory on any log."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.training.estimators.interface import Training
from explorank.training.learned.alternatives import add_likely_items
from explorank.training.learned.design import Design
from explorank.training.learned.first_occurrence import detect_first_occurrence_bias
from explorank.training.learned.replay import TermReplay
from explorank.training.replay.batch import Batch
from explorank.training.replay.hashed_random import hash_to_uniform

_MAX_FULL_SET_SIZE = 256
_MAX_SMALL_LOG_CHOICES = 10_000
_SAMPLED_SET_COST = 89  # in pairs, with a choice's proposal and transitions
_SAMPLED_LOGGED_ALTERNATIVES = 99
_RUN_LENGTH = 32  # consecutive choices of a history are sampled together, because they share a GP replay
_RECENCY_EXPONENT = 1.0


class _AlternativeCounts(NamedTuple):
    uniform: int
    proposed: int


def _count_alternatives(training: Training) -> _AlternativeCounts:
    """How many items to sample from a large market. With many choices, more would add little precision."""
    is_small = np.count_nonzero(training.events) <= _MAX_SMALL_LOG_CHOICES
    return _AlternativeCounts(40, 48) if is_small else _AlternativeCounts(19, 28)


def has_large_sets(training: Training) -> bool:
    """Return whether the fit samples the candidate sets."""
    return bool(training.trials.set_sizes.max() > _MAX_FULL_SET_SIZE)


def sample_batches(training: Training, max_choices: int, max_pairs: float) -> list[Batch]:
    """Sample up to about `max_choices` training choices and `max_pairs` (choice, candidate) pairs.

    A larger sample contains every smaller one. A later choice is more likely to be sampled.
    """
    trials = copy(training.trials)
    trials.sample_size = 0
    width = int(trials.set_sizes.max())
    if has_large_sets(training):
        is_logged = trials.alternatives == "logged"
        trials.sample_size = (
            _SAMPLED_LOGGED_ALTERNATIVES if is_logged else _count_alternatives(training).uniform
        )
        width = 1 + trials.sample_size if is_logged else _SAMPLED_SET_COST
    events = _sample_events(training, min(max_choices, max_pairs / max(width, 1)))
    requested = np.zeros(len(training.log), bool)
    requested[events] = True
    runs = training.log.position[events] // _RUN_LENGTH
    plans = [plan for run in np.unique(runs) for plan in trials.plan_batches(events[runs == run])]
    batches = (trials.build_batch(plan, requested) for plan in plans)
    # The copies do not hold the arrays that `scored` caches, and request only the steps that are scored.
    return [replace(batch, wanted=batch.scored) for batch in batches if batch.scored.any()]


def _sample_events(training: Training, budget: float) -> Ints:
    """The sorted events of a seeded sample of runs. A choice costs 1, and more after a long history."""
    log = training.log
    is_eligible = training.trials.eligible & training.events
    (starts,) = (log.position % _RUN_LENGTH == 0).nonzero()
    positions = log.position[starts]
    costs = 1 + positions / 4096
    if np.isfinite(log.rating).any() and log.items.feature_names:
        costs += (positions.clip(max=2560) / 512) ** 2  # the GP's share
    costs *= np.add.reduceat(is_eligible, starts, dtype=np.int32)
    recency = (log.time[starts].argsort(kind="stable").argsort() + 1) / len(starts)
    uniforms = hash_to_uniform(log.user_keys[log.user[starts]], starts + training.trials.seed)
    order = np.argsort(uniforms / recency**_RECENCY_EXPONENT)
    is_sampled = np.zeros(len(starts), bool)
    is_sampled[order] = costs[order].cumsum() - costs[order] < budget
    return np.flatnonzero(is_eligible & is_sampled.repeat(np.diff(starts, append=len(log))))


def build_design(
    training: Training,
    replay: TermReplay,
    batches: Sequence[Batch],
    *,
    terms: Sequence[str],
    contexts: Sequence[str],
) -> Design:
    """Return the named `terms` and `contexts` of the scored steps of the result of `sample_batches`."""
    trials = training.trials
    is_market_sampled = has_large_sets(training) and trials.alternatives != "logged"
    proposed_count = _count_alternatives(training).proposed if is_market_sampled else 0
    choice_count = sum(int(batch.wanted.sum()) for batch in batches)
    candidate_count = max(batch.shape[2] for batch in batches) + proposed_count
    design = Design(
        terms=np.zeros((choice_count, len(terms), candidate_count), np.float32),
        contexts=np.empty((choice_count, len(contexts)), np.float32),
        log_weight=np.full((choice_count, candidate_count), -np.inf, np.float32),
        chosen=np.empty(choice_count, np.intp),
        chosen_terms=np.empty((choice_count, len(terms)), np.float32),
        users=np.empty(choice_count, np.intp),
    )
    bias = detect_first_occurrence_bias(trials)
    offset = 0
    for stored_batch in batches:
        batch = replace(stored_batch)  # a copy, so that the arrays that it caches are freed after this step
        sampling_weight: Floats = np.zeros(1)
        if proposed_count:
            batch, sampling_weight = add_likely_items(trials, replay.population, batch, count=proposed_count)
        penalty = 0 if batch.penalty is None else batch.penalty
        batch_log_weight = np.broadcast_to(sampling_weight + penalty, batch.shape)
        columns = slice(batch.shape[2])
        moments = replay.moment_replay.compute_moments(batch)
        for steps, values, context_values, _ in replay.iter_slices(
            batch, moments, terms=terms, contexts=contexts
        ):
            indices = np.arange(len(values))
            chosen = batch.chosen[steps]
            rows = slice(offset, offset + len(values))
            offset = rows.stop
            design.chosen[rows] = chosen
            design.users[rows] = batch.user[steps[0]]
            design.chosen_terms[rows] = values[indices, :, chosen]
            chosen_terms = design.chosen_terms[rows, :, None]
            differences = design.terms[rows, :, columns]
            np.subtract(values, chosen_terms, out=differences)
            design.contexts[rows] = context_values
            log_weight = batch_log_weight[steps]
            if bias:
                items = training.log.items.item[np.broadcast_to(batch.options, batch.shape)[steps]]
                log_weight = np.where(bias.find_comparable(items, batch.trials[steps]), log_weight, -np.inf)
            design.log_weight[rows, columns] = log_weight - log_weight[indices, chosen, None]
    return design
