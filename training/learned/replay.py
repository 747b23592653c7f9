"""Replays a log through the same term and context functions that serve a ranking."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.errors import InputError
from explorank.models.interfaces import Moments
from explorank.models.learned.behaviour import WINDOW_SIZE
from explorank.models.learned.contexts import add_ranking_contexts, compute_history_contexts
from explorank.models.learned.history import RecentHistory, get_window_rows
from explorank.models.learned.items import EncodedItems
from explorank.models.learned.liking import compute_log_like_probability
from explorank.models.learned.mixture import Mixture, compute_joint_log_probabilities, marginalise_classes
from explorank.models.learned.past import MAX_PAST_CHOICES, Clock, PastChoices
from explorank.models.learned.popularity import PSEUDO_COUNTS
from explorank.models.learned.term_inputs import StreamInputs, TermInputs
from explorank.models.learned.terms import PERCEIVED_TERMS, TERMS_WITH_EMBEDDINGS, compute_terms
from explorank.models.model import Model
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.learned.encoded_log import EncodedLog, UserSequences
from explorank.training.learned.periodic_popularity import PeriodicPopularity
from explorank.training.learned.population import EventPopulations, PopulationReplay, was_fitted_to
from explorank.training.learned.signals import SignalReplay
from explorank.training.replay.batch import Batch
from explorank.training.replay.moments import MomentReplay

_SLICE_VALUES = 1 << 19  # the size of the largest matrix of one `StepSlice`


class StepSlice(NamedTuple):
    """The terms and contexts of n of a batch's scored steps."""

    steps: tuple[Ints, Ints]  # indices into (B, S)
    terms: Floats  # (n, J, M)
    contexts: Floats  # (n, C)
    inputs: TermInputs


class TermReplay:
    """Computes the terms and contexts of any batch of a log. `population_means` is `learned.habits`."""

    def __init__(
        self,
        model: Model,
        encoded_log: EncodedLog,
        *,
        population: PopulationReplay,
        population_means: Mapping[str, float],
        clock: Clock | None,
        signals: SignalReplay | None = None,
    ) -> None:
        self.signals = signals
        self.clock = clock
        self.space = encoded_log.space
        self.population = population
        self.population_means = population_means
        self.moment_replay = MomentReplay(model, encoded_log.log, allows_float32=True)
        self._log = encoded_log.log
        self._encoded_log = encoded_log
        learned = model.learned or {}
        self._periodic = PeriodicPopularity(learned, self._log) if "popularity" in learned else None
        self._perceived_replay = self.moment_replay
        if model.features:
            self._perceived_replay = MomentReplay(encoded_log.space.perceived, self._log, allows_float32=True)

    def iter_slices(
        self, batch: Batch, moments: Moments, *, terms: Sequence[str], contexts: Sequence[str]
    ) -> Iterator[StepSlice]:
        """Yield the named `terms` and `contexts` of the scored steps, given the learner's `moments`."""
        catalogue = self._encoded_log.catalogue
        perceived = moments
        if any(name in PERCEIVED_TERMS for name in terms):
            perceived = self._perceived_replay.compute_moments(batch)
        tried = batch.scatter_to_candidates(np.asarray(batch.tried > 0, np.float64), 0.0) > 0
        sequences = UserSequences(self._encoded_log, batch.user, self.population_means)
        all_rows = np.broadcast_to(batch.options, batch.shape)
        has_one_set = batch.options.shape[:2] == (1, 1)
        # Sorted by step, so that the windows in a slice have similar lengths.
        step_indices, history_indices = batch.scored.T.nonzero()
        depth = max(min(batch.steps[-1], WINDOW_SIZE), catalogue.points.shape[1], len(terms))
        slice_size = max(
            _SLICE_VALUES // max(batch.shape[2] * depth, min(batch.steps[-1], MAX_PAST_CHOICES)), 1
        )
        uses_embeddings = not TERMS_WITH_EMBEDDINGS.isdisjoint(terms)
        for start in range(0, len(step_indices), slice_size):
            steps = history_indices[start : start + slice_size], step_indices[start : start + slice_size]
            events = batch.trials[steps]
            view = self.population.select_events(events)
            add_population = partial(
                self._add_population_columns, view, events, uses_embeddings=uses_embeddings
            )
            history = self._build_history(
                batch, sequences, histories=steps[0], events=events, add_population=add_population
            )
            rows = all_rows[steps][:1] if has_one_set else all_rows[steps]
            items = add_population(catalogue.take(rows), self._log.items.item[rows])
            signals = self.signals.select_events(events) if self.signals else None
            inputs = TermInputs(
                history,
                items,
                tried=tried[steps],
                moments=Moments(moments.mean[steps], moments.sd[steps]),
                perceived=Moments(perceived.mean[steps], perceived.sd[steps]),
                stream=StreamInputs(self._log.time[events], view, items.slots, history.recent.slots, signals),
            )
            context_values = add_ranking_contexts(
                compute_history_contexts(history, contexts), inputs, contexts
            )
            yield StepSlice(steps, compute_terms(inputs, terms), context_values, inputs)

    def build_scorer(self, mixture: Mixture) -> Scorer:
        """Return the scorer of `mixture`."""
        sizes = {"terms": len(mixture.terms), "types": len(mixture.type_weights)}
        return Scorer(partial(self._forecast_batch, mixture), sizes)

    def _forecast_batch(self, mixture: Mixture, batch: Batch) -> Forecast:
        moments = self.moment_replay.compute_moments(batch)
        logits = np.zeros(batch.shape)
        model = self.moment_replay.model
        liking = (model.learned or {}).get("liking")
        log_like = np.zeros(batch.shape, np.float32)
        for steps, terms, contexts, inputs in self.iter_slices(
            batch, moments, terms=mixture.terms, contexts=mixture.contexts
        ):
            weights, class_log_probabilities = mixture.compute_user_weights(contexts)
            utilities = weights @ terms
            if (interactions := mixture.compute_interactions(terms, contexts)) is not None:
                utilities += interactions[:, None]
            if batch.penalty is not None:
                utilities += np.broadcast_to(batch.penalty, batch.shape)[steps][:, None]
            joint = compute_joint_log_probabilities(utilities, class_log_probabilities)
            log_probabilities = marginalise_classes(joint)
            logits[steps] = np.where(np.isneginf(log_probabilities), 0, log_probabilities)
            if liking:
                log_like[steps] = compute_log_like_probability(inputs, liking, model.beta)
        rating, rating_sd = self.moment_replay.predict_chosen_rating(batch, moments)
        return Forecast(logits, rating, rating_sd, log_like_probability=log_like if liking else None)

    def _build_history(
        self,
        batch: Batch,
        sequences: UserSequences,
        *,
        histories: Ints,
        events: Ints,
        add_population: Callable[[EncodedItems, Ints], EncodedItems],
    ) -> RecentHistory:
        log = self._log
        encoded_log = self._encoded_log
        position = log.position[events]
        # A first choice has an empty window, which is padded with the event itself at weight 0.
        past = np.where(
            position[:, None] > 0, get_window_rows(events, position, MAX_PAST_CHOICES), events[:, None]
        )
        window = past[:, :WINDOW_SIZE]
        is_known = batch.known_from[histories[:, None], log.position[window]] <= position[:, None]
        earlier_count, behaviour = sequences.compute_behaviour(events)
        return RecentHistory(
            space=encoded_log.space,
            recent=add_population(encoded_log.encode_choices(window), log.item[window]),
            ratings=np.where(is_known, log.rating[window], np.nan),
            position=position,
            choice_count=earlier_count,
            statistics=behaviour,
            evidence=self._periodic.get_evidence(events) if self._periodic else np.zeros(len(events)),
            past=PastChoices(
                encoded_log.catalogue.keys[log.item_row[past]],
                encoded_log.get_categories(past),
                times=log.time[past],
                lengths=position,
                clock=self.clock,
            ),
        )

    def _add_population_columns(
        self,
        view: EventPopulations,
        events: Ints,
        encoded: EncodedItems,
        items: Ints,
        *,
        uses_embeddings: bool,
    ) -> EncodedItems:
        no_popularity = np.broadcast_to(np.float32(0), (*items.shape, len(PSEUDO_COUNTS)))
        return encoded._replace(
            popularity=self._periodic.get_popularity(items, events) if self._periodic else no_popularity,
            embeddings=view.get_embeddings(items) if uses_embeddings else encoded.embeddings,
            slots=self.population.item_slots[items],
        )


def build_learned_scorer(model: Model, training: Training, *, is_in_sample: bool = False) -> Scorer:
    """Return the scorer of a complete model with a learned choice rule, which matches the service.

    On the log that the model was fitted to, its `population` and embeddings hold the very choices to predict.
    Those of the earlier choices replace them, as in the fit. `is_in_sample` asserts that this is the log.
    """
    learned = model.learned or {}
    if "popularity" in learned and training.trials.choice_sample.event_count > len(training.log):
        raise InputError("a model file with learned.popularity cannot run on a cluster; fit it again")
    if is_in_sample or was_fitted_to(model, training.trials):
        population = PopulationReplay.from_trials(training.trials)
    else:
        population = PopulationReplay.from_model(model, training.trials)
    replay = TermReplay(
        model,
        EncodedLog(model, learned["space"], training.log),
        population=population,
        population_means=learned["habits"],
        clock=Clock(**learned["clock"]) if "clock" in learned else None,
        signals=SignalReplay(learned["signals"], training.log) if "signals" in learned else None,
    )
    return replay.build_scorer(Mixture.from_file(learned))
