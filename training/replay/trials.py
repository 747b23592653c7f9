"""Which choices of a log are scored, against which candidates, and how they are grouped into batches."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import pdtr

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Ints, Mask
from explorank.models.errors import InputError
from explorank.training.replay.batch import Batch, CandidateSets
from explorank.training.replay.candidate_sets import (
    MarketCandidateSets,
    append_average_item,
    build_logged_sets,
    sample_columns,
)
from explorank.training.replay.choice_sample import ChoiceSample
from explorank.training.replay.hashed_random import compute_event_seeds, hash_to_uniform
from explorank.training.replay.last_observed_features import fill_last_observed
from explorank.training.replay.skipped import (
    Skipped,
    count_skipped_in_batch,
    list_skipped_warnings,
    merge_skipped,
)

type Alternatives = str | int
NAMED_ALTERNATIVES = ("all", "unrated", "logged", "average")

# A pair is one candidate at one step. A batch is small enough for its arrays to stay in the CPU cache.
_BATCH_PAIRS = 1 << 17
_LONG_HISTORY_BATCH_PAIRS = 1 << 22

# Above both of these limits, the default is to sample the alternatives.
_MANY_OPTIONS = 2000
_MANY_PAIRS = 2e8
_DEFAULT_SAMPLE_SIZE = 99
_MAX_SHARED_STEPS = 64

# Users avoid repeats if they make none, or at most this fraction of those of random choice and significantly
# fewer.
_MAX_AVOIDED_REPEAT_RATIO = 0.25
_AVOIDED_REPEAT_P_VALUE = 1e-3


@dataclass(frozen=True)
class BatchPlan:
    """The description of a batch: the first event of each history, and the positions to predict."""

    starts: Ints
    steps: Ints


@dataclass(frozen=True)
class LogSize:
    """The properties of a log that determine its default alternatives."""

    has_choice_sets: bool
    max_set_size: int
    pair_count: int
    repeat_count: int
    expected_repeat_count: float  # if each choice were uniform among the available items

    @classmethod
    def from_partitions(cls, sizes: Sequence[LogSize]) -> Self:
        """Combine the sizes of a log's partitions."""
        return cls(
            any(size.has_choice_sets for size in sizes),
            max(size.max_set_size for size in sizes),
            sum(size.pair_count for size in sizes),
            sum(size.repeat_count for size in sizes),
            sum(size.expected_repeat_count for size in sizes),
        )

    @property
    def avoids_repeats(self) -> bool:
        """Whether there are no repeat choices, or far fewer than random choice would give."""
        return self.repeat_count == 0 or bool(
            self.repeat_count <= _MAX_AVOIDED_REPEAT_RATIO * self.expected_repeat_count
            and pdtr(self.repeat_count, self.expected_repeat_count) < _AVOIDED_REPEAT_P_VALUE
        )

    def select_alternatives(self, *, detect_avoided_repeats: bool) -> Alternatives:
        """The logged sets of available items, if any; otherwise all items, or a sample for a large log."""
        if self.has_choice_sets:
            return "logged"
        is_large = self.max_set_size > _MANY_OPTIONS and self.pair_count > _MANY_PAIRS
        if detect_avoided_repeats and self.avoids_repeats:
            return f"unrated:{_DEFAULT_SAMPLE_SIZE}" if is_large else "unrated"
        return _DEFAULT_SAMPLE_SIZE if is_large else "all"


class Trials:
    """The choices of a log that are eligible for scoring, with their candidate sets.

    `alternatives` is one of `NAMED_ALTERNATIVES`, a sample size, "unrated:" and a sample size, or None for
    the log's default. With `detect_avoided_repeats`, that default excludes chosen items if users avoid them.
    Batches index `trials.log`, which may have more catalogue rows than the argument `log`.
    """

    def __init__(
        self,
        log: EventLog,
        alternatives: Alternatives | None = None,
        seed: int = 0,
        *,
        detect_avoided_repeats: bool = False,
    ) -> None:
        self.log = fill_last_observed(log)
        self.seed = seed
        self.original_items = log.items
        self.market_sets = MarketCandidateSets(self.log)
        self.known_from = _compute_known_from(log)
        self.eligible: Mask = (log.position > 0) & ~log.forced & log.is_predicted
        self.unscored = {"first": int((log.position == 0).sum())}
        self.unscored["forced"] = int((log.forced & (log.position > 0)).sum())
        if log.target_event or not log.is_predicted.all():
            self.unscored["other_type"] = len(log) - int(self.eligible.sum()) - sum(self.unscored.values())
        self.set_sizes: Ints = self.market_sets.sizes[self.market_sets.set_index]  # upper bounds, by event
        has_choice_set = np.zeros(len(log), bool) if log.choice_sets is None else log.choice_sets.lengths > 0
        sizes = self.set_sizes[self.eligible]
        self.log_size = LogSize(
            log.has_available_sets and bool(has_choice_set[self.eligible].any()),
            int(sizes.max(initial=0)),
            int(sizes.sum()),
            repeat_count=int((self.eligible & ~log.explored).sum()),
            expected_repeat_count=self._expect_random_repeats(),
        )
        self.has_default_alternatives = alternatives is None
        if alternatives is None:
            alternatives = self.log_size.select_alternatives(detect_avoided_repeats=detect_avoided_repeats)
        self.alternatives, self.sample_size = _parse_alternatives(alternatives)
        self.untried_only = str(self.alternatives).startswith("unrated")
        self._has_random_choices = False
        self._shares_samples = False
        if self.alternatives == "logged":
            if log.choice_sets is None:
                raise InputError(
                    "--alternatives is logged, but the events have no choice_set column; pass another value"
                )
            self.unscored["no_choice_set"] = int((self.eligible & ~has_choice_set).sum())
            self.eligible &= has_choice_set
            self.set_sizes = log.choice_sets.lengths
        elif self.alternatives == "average":
            self.log = replace(self.log, items=append_average_item(self.log.items, self.market_sets))
            self.set_sizes = np.full(len(log), 2)

    @property
    def option_counts(self) -> Ints:
        """An upper bound on each event's number of candidates, after sampling."""
        return np.minimum(self.set_sizes, self.sample_size + 1) if self.sample_size else self.set_sizes

    @cached_property
    def choice_sample(self) -> ChoiceSample:
        """All users' choices. On a cluster, where `log` has only some users, it is set to that of all."""
        # If several threads compute it at once, all return the first result, and so share its caches.
        sample: ChoiceSample = vars(self).setdefault("choice_sample", ChoiceSample.from_log(self.log))
        return sample

    def transform_log(self, function: Callable[[EventLog], EventLog]) -> Trials:
        """Return the trials of `function(log)`, with the same alternatives and seed."""
        return Trials(function(replace(self.log, items=self.original_items)), self.alternatives, self.seed)

    def require_choices(self) -> None:
        """Raise `InputError` if no choice is eligible."""
        if self.unscored["first"] == len(self.log):
            raise InputError(
                "no choice can be scored: each user or episode has only one, and the first is not scored, "
                "because the models predict from earlier choices; check the columns user_id and episode"
            )
        if not self.eligible.any():
            raise InputError(
                "no choice can be scored: each is the first of its user or episode, is forced, or has no "
                "choice set; check the columns user_id, episode and forced"
            )

    def build_all_skipped_error(self) -> InputError:
        """Return the error for a log in which every eligible choice is skipped."""
        warnings = list_skipped_warnings(self.count_skipped(), is_logged=self.alternatives == "logged")
        causes = " ".join(map(str, warnings))
        return InputError(f"nothing is left to score under --alternatives {self.alternatives}: {causes}")

    def count_skipped(self) -> dict[str, Skipped]:
        """Count, by reason, the eligible choices that cannot be scored against their candidates."""
        return merge_skipped(map(count_skipped_in_batch, self.iter_batches()))

    def subsample_alternatives(self, sample_size: int) -> Self:
        """Return the same trials with a uniform sample of alternatives, which keeps a logit consistent."""
        subsampled = copy(self)
        subsampled.sample_size = min(self.sample_size or sample_size, sample_size)
        return subsampled

    def share_samples(self) -> Self:
        """Return the same trials, in which consecutive choices of a history sample the same alternatives.

        Each sample is still uniform. A GP replays such a run with one kernel matrix, not one for each step.
        """
        shared = copy(self)
        shared._shares_samples = True
        return shared

    def randomize_choices(self) -> Self:
        """Return the control for "average": the same histories, with a uniform draw as each scored choice."""
        control = copy(self)
        control._has_random_choices = True
        return control

    def iter_batches(self, events: Mask | None = None) -> Iterator[Batch]:
        """Yield batches that score each eligible event in the mask `events` (default: all) exactly once."""
        requested = self.eligible if events is None else self.eligible & events
        return (self.build_batch(plan, requested) for plan in self.plan_batches(np.flatnonzero(requested)))

    def plan_batches(self, events: Ints) -> list[BatchPlan]:
        """Group the sorted `events` into batches without building them, so that threads can build them."""
        if not len(events):
            return []
        log = self.log
        first_indices = np.flatnonzero(np.diff(log.history[events], prepend=-1))  # one for each history
        last_events = events[np.append(first_indices[1:], len(events)) - 1]
        first_steps = log.position[events[first_indices]]
        lengths = log.position[last_events] + 1
        is_sampled_directly = self.market_sets.table is not None and self.alternatives != "logged"
        set_sizes = self.set_sizes[events]
        if self.sample_size and is_sampled_directly:
            set_sizes = np.minimum(set_sizes, self.sample_size + 1)
        widths = np.maximum.reduceat(set_sizes, first_indices)
        widths = widths.clip(min=np.minimum(lengths, len(log.items.ids)))
        order = np.lexsort((self.market_sets.market[last_events], -widths, -lengths))
        starts = (last_events - lengths + 1)[order]
        negated_lengths = -lengths[order]  # ascending, for searchsorted
        plans = []
        begin = 0
        while begin < len(order):
            length = lengths[order[begin]]
            width = widths[order[begin]]
            capacity = _BATCH_PAIRS // (length * width * (1 + len(log.items.feature_names) // 256))
            end = min(begin + max(capacity, 1), int(negated_lengths.searchsorted(-length, side="right")))
            steps = np.arange(first_steps[order[begin:end]].min(), length)
            stride = max((_LONG_HISTORY_BATCH_PAIRS if length > 64 else 8 * _BATCH_PAIRS) // width, 1)
            plans += [
                BatchPlan(starts[begin:end], steps[offset : offset + stride])
                for offset in range(0, len(steps), stride)
            ]
            begin = end
        return plans

    def build_batch(self, plan: BatchPlan, requested: Mask | None = None) -> Batch:
        """Build one batch. `requested` is a mask over all events, by default `self.eligible`."""
        events = plan.starts[:, None] + np.arange(plan.steps[-1] + 1)
        trials = events[:, plan.steps]
        candidates = self._build_candidates(trials)
        if 0 < self.sample_size < candidates.rows.shape[1] - 1:
            candidates = self._sample_candidates(candidates, trials)
        return Batch(
            log=self.log,
            events=events,
            steps=plan.steps,
            known_from=self.known_from[events],
            wanted=(self.eligible if requested is None else requested)[trials],
            candidates=candidates,
            untried_only=self.untried_only,
        )

    def _expect_random_repeats(self) -> float:
        """The expected number of repeats under random choice, given the items that each history has tried."""
        log = self.log
        earlier_count: Ints = np.cumsum(log.explored) - log.explored
        tried_count: Ints = earlier_count - earlier_count[np.arange(len(log)) - log.position]
        return float((tried_count / self.set_sizes.clip(1)).clip(max=1).sum(where=self.eligible))

    def _build_candidates(self, trials: Ints) -> CandidateSets:
        log = self.log
        market_sets = self.market_sets
        set_index: Ints
        if self.alternatives in ("average", "logged"):  # each step has its own set
            events = trials.ravel()
            market = market_sets.market[events]
            set_index = np.arange(len(events)).reshape(trials.shape)
            if self.alternatives == "logged" and log.choice_sets is not None:
                rows = build_logged_sets(log, log.choice_sets, events=events, market=market)
                return CandidateSets(log, rows=rows, market=market, set_index=set_index)
            rows = self._pair_with_average_item(events)
            return CandidateSets(log, rows=rows, market=market, set_index=set_index, chosen_first=True)
        set_index = market_sets.set_index[trials]
        if (set_index == set_index[:, :1]).all():
            set_index = set_index[:, :1]
        distinct, set_index = np.unique(set_index, return_inverse=True)
        return CandidateSets(
            log,
            rows=market_sets.get_rows(distinct),
            market=market_sets.market[market_sets.example_event[distinct]],
            set_index=set_index[:1, :1] if len(distinct) == 1 else set_index,
        )

    def _pair_with_average_item(self, events: Ints) -> Ints:
        """(len(events), 2): the catalogue rows of the chosen item and of the average item."""
        market_sets = self.market_sets
        set_index = market_sets.set_index[events]
        chosen = market_sets.log.item_row[events]
        if self._has_random_choices:
            sampled = market_sets.sample_rows(set_index, hash_to_uniform(self._event_seeds[events], 0))
            chosen = np.where(sampled < 0, chosen, sampled)
        return np.column_stack([chosen, len(market_sets.log.items.item) + set_index])

    def _sample_candidates(self, candidates: CandidateSets, trials: Ints) -> CandidateSets:
        chosen = candidates.find_columns(self.log.item[trials][..., None]).ravel()
        set_index = np.broadcast_to(candidates.set_index, trials.shape).ravel()
        set_sizes = (candidates.rows >= 0).sum(axis=1)[set_index]
        events = trials.ravel()
        if self._shares_samples:
            # Relative to the variance of a run's choices, its shared sample adds steps / `sample_size`.
            events = events - self.log.position[events] % min(self.sample_size, _MAX_SHARED_STEPS)
        columns = sample_columns(
            set_sizes,
            chosen.clip(0),
            count=self.sample_size,
            seeds=self._event_seeds[events],
            is_stable=self._shares_samples,
        )
        return CandidateSets(
            self.log,
            rows=np.where(columns < 0, -1, candidates.rows[set_index[:, None], columns]),
            market=candidates.market[set_index],
            set_index=np.arange(len(set_index)).reshape(trials.shape),
        )

    @cached_property
    def _event_seeds(self) -> Ints:
        return compute_event_seeds(self.log, self.seed)


def _parse_alternatives(alternatives: Alternatives) -> tuple[Alternatives, int]:
    """Return the normal form of `alternatives`, and its sample size or else 0."""
    if alternatives in NAMED_ALTERNATIVES:
        return alternatives, 0
    digits = str(alternatives).removeprefix("unrated:")
    if digits.isdecimal() and int(digits) > 0:
        size = min(int(digits), 1 << 31)
        return (size if digits == str(alternatives) else f"unrated:{size}"), size
    names = ", ".join(NAMED_ALTERNATIVES)
    raise InputError(
        f"alternatives must be one of {names}, or how many to sample (N or unrated:N, at least 1), got "
        f"{alternatives!r}"
    )


def _compute_known_from(log: EventLog) -> Ints:
    """The first position at which each rating is known. A rating that ties with a choice is not yet known."""
    known_from = log.position + 1
    (late,) = (log.rated_at > log.time).nonzero()
    if len(late):
        history = log.history[late]
        keys = log.history + 1j * log.time  # complex numbers sort lexicographically, by the real part first
        next_events = keys.searchsorted(history + 1j * log.rated_at[late], "right")
        known_from[late] = next_events - log.history_starts[history]
    known_from[np.isnan(log.rating)] = np.iinfo(np.int32).max
    return known_from
