"""Fits the model `learned`: the learner's prior, then the term selection, then the weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Semaphore
from typing import Any, NamedTuple

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.models.learned.behaviour import BEHAVIOUR_STATISTICS
from explorank.models.learned.contexts import (
    CLASS_CONTEXTS,
    CONTEXT_NAMES,
    list_required_statistics,
)
from explorank.models.learned.hidden_layer import HiddenLayer
from explorank.models.learned.mixture import Mixture
from explorank.models.learned.population_terms import TRANSITION_TERMS
from explorank.models.learned.term_descriptions import describe_signal_term
from explorank.models.learned.terms import (
    PAIRWISE_TERMS,
    PERCEIVED_TERMS,
    TERM_NAMES,
    TERMS_WITH_EMBEDDINGS,
)
from explorank.models.model import Model
from explorank.training.estimators.interface import Scorer, Training, compute_sample_priorities
from explorank.training.learned.clock import fit_clock
from explorank.training.learned.coefficients import list_coefficients
from explorank.training.learned.design import Design, DesignScaler
from explorank.training.learned.encoded_log import EncodedLog
from explorank.training.learned.hidden_layer import DEFAULT_UNIT_COUNT, add_layer_utilities, fit_hidden_layer
from explorank.training.learned.input_filters import POPULATION_INPUTS, list_unusable_inputs
from explorank.training.learned.latent_classes import DEFAULT_CLASS_COUNT, fit_latent_classes
from explorank.training.learned.logit import Estimate, Logit, fit_logit, select_inputs
from explorank.training.learned.population import (
    PopulationReplay,
    build_embedding_entry,
    build_population_entry,
)
from explorank.training.learned.priors import fit_priors
from explorank.training.learned.replay import TermReplay, build_learned_scorer
from explorank.training.learned.sampling import build_design, has_large_sets, sample_batches
from explorank.training.learned.signal_selection import screen_type_terms
from explorank.training.learned.signals import SignalReplay
from explorank.training.learned.space import fit_space, sample_space_batches
from explorank.training.replay.batch import Batch
from explorank.training.replay.partitions import Partitions
from explorank.training.time_split import include_first_choices

# The sample limits of each stage: choices, and (choice, candidate) pairs.
_SELECTION_SAMPLE = (12_000, 8e5)
_WEIGHT_SAMPLE = (40_000, 2.7e6)
_MAX_PRIOR_EVENTS = 2_000_000

# Serving costs, relative to a typical term.
_PERCEIVED_TERM_COST = 16.0  # a second GP
_PAIRWISE_TERM_COST = 30.0  # in a set of more than `_LARGE_SET_SIZE` candidates
_LATEST_PAIRWISE_TERM_COST = 8.0
_LARGE_SET_SIZE = 1000

_LOGITS_PER_SD = 1.7  # a logistic function with this slope is closest to the normal distribution function
_LIKING_MARGIN = 1.5  # the logit of liking an item whose score is the user's mean rating
_PROFILE_WEIGHTS = {"profile_weight": 60.0, "max_profile_weight": 10.0}

_design_slots = Semaphore(2)  # a design takes up to 500 MB, and folds are fitted in parallel

_UNIFORM_MIXTURE = Mixture(("tried",), ("constant",), np.ones((2, 1)), *np.zeros((3, 1, 1)))


class _Components(NamedTuple):
    model: Model  # without the population statistics and the embeddings
    replay: TermReplay
    mixture: Mixture


class _Selection(NamedTuple):
    terms: tuple[str, ...]
    contexts: tuple[str, ...]
    scaler: DesignScaler
    start: Estimate


@dataclass(frozen=True)
class LearnedEstimator:
    """The estimator of the model `learned`. Its fields exist for ablations."""

    excluded: Collection[str] = ()  # the names of terms and contexts that the fit must not use
    class_count: int = DEFAULT_CLASS_COUNT
    unit_count: int = DEFAULT_UNIT_COUNT
    requires_features = False

    def fit(self, training: Training) -> Scorer:
        """Return a scorer whose population statistics come only from the choices before each event."""
        model, replay, mixture = self._fit_components(training)
        again = partial(build_learned_scorer, model, is_in_sample=True)
        return replace(replay.build_scorer(mixture), again=again)

    def fit_model(self, training: Training, partitions: Partitions) -> tuple[Model, list[Diagnostic]]:
        """Return the model to serve, with the population statistics as of the end of the log."""
        model, replay, mixture = self._fit_components(training)
        stream = replay.population.stream
        learned = dict(model.learned or {})
        if TERMS_WITH_EMBEDDINGS.intersection(mixture.terms):
            learned["tastes"] = build_embedding_entry(stream)
        population = None
        if POPULATION_INPUTS & {*mixture.terms, *mixture.contexts}:
            population = build_population_entry(
                partitions,
                with_transitions=bool(TRANSITION_TERMS.keys() & mixture.terms),
                half_lives=stream.snapshot.half_lives.tolist(),
            )
        return replace(model, learned=learned, population=population, fitted=True), []

    def _fit_components(self, training: Training) -> _Components:
        base_model = training.model({"learner": "gp" if training.log.items.feature_names else "bmt"})
        model = fit_priors(_sample_users(training, _MAX_PRIOR_EVENTS), base_model)
        batches = sample_space_batches(training)
        space = fit_space(training, base_model, batches)
        learned: dict[str, Any] = {"space": space}
        if clock := fit_clock(training):
            learned["clock"] = clock._asdict()
        if ratings := training.census.rating_summary:
            scale = model.noise_variance**0.5 / _LOGITS_PER_SD
            learned["liking"] = {
                "threshold": ratings.mean - _LIKING_MARGIN * scale,
                "scale": scale,
                **_PROFILE_WEIGHTS,
            }
        model = replace(model, learned=learned)
        encoded_log = EncodedLog(model, space, training.log)
        replay = TermReplay(
            model,
            encoded_log,
            population=PopulationReplay.from_trials(training.trials),
            population_means=_compute_behaviour_means(encoded_log, batches),
            clock=clock,
            signals=SignalReplay.from_training(training, encoded_log),
        )
        excluded = {*self.excluded, *list_unusable_inputs(training, encoded_log, has_clock=clock is not None)}
        with _design_slots:
            mixture, coefficients = self._fit_mixture(
                replace(training, trials=include_first_choices(training.trials)), replay, excluded
            )
        means = {name: replay.population_means[name] for name in list_required_statistics(mixture.contexts)}
        learned = {**learned, "coefficients": coefficients, **mixture.to_file(), "habits": means}
        if replay.signals and (signals := replay.signals.build_entry(mixture.terms)):
            learned["signals"] = signals
            learned["coefficients"] = [
                each | describe_signal_term(each["term"], signals) for each in coefficients
            ]
        return _Components(replace(model, learned=learned), replay, mixture)

    def _fit_mixture(
        self, training: Training, replay: TermReplay, excluded: Collection[str]
    ) -> tuple[Mixture, list[dict[str, Any]]]:
        batches = sample_batches(training, *_SELECTION_SAMPLE)
        if not batches:
            return _UNIFORM_MIXTURE, []
        selection = _select_inputs(training, replay, batches, excluded)
        batches = sample_batches(training, *_WEIGHT_SAMPLE)
        design = build_design(training, replay, batches, terms=selection.terms, contexts=selection.contexts)
        design = selection.scaler.scale_in_place(design)
        fit = fit_logit(design, selection.start, max_steps=8, adapt_prior=True)
        coefficients = list_coefficients(
            design,
            fit,
            terms=selection.terms,
            term_scale=selection.scaler.term_scale,
            salient_names=replay.space.salient_names,
        )
        return self._extend_logit(design, fit, selection, is_sampled=has_large_sets(training)), coefficients

    def _extend_logit(
        self, design: Design, fit: Logit, selection: _Selection, *, is_sampled: bool
    ) -> Mixture:
        """Add a hidden layer and latent classes to `fit`, where they improve it."""
        terms, contexts, scaler, _ = selection
        hidden = None
        if layer_fit := fit_hidden_layer(design, fit, self.unit_count):
            layer, logit_weights = layer_fit
            add_layer_utilities(design, layer)
            fit = fit_logit(design, Estimate(logit_weights, fit.precision), max_steps=1)
            hidden = HiddenLayer(
                (layer.term_weights / scaler.term_scale).astype(np.float32),
                scaler.unscale_context_weights(layer.context_weights).astype(np.float32),
                layer.output_weights,
            )
        # Sampling corrects the likelihood of one class exactly, and a hidden layer leaves little for more.
        class_count = 1 if hidden and is_sampled else self.class_count
        weights = fit_latent_classes(
            design, fit, class_contexts=np.isin(contexts, list(CLASS_CONTEXTS)), class_count=class_count
        )
        return Mixture(
            terms=terms,
            contexts=contexts,
            context_range=scaler.context_range,
            weights=scaler.unscale_context_weights(weights.shared_weights / scaler.term_scale[:, None]),
            type_weights=weights.class_weights / scaler.term_scale,
            type_evidence=scaler.unscale_context_weights(weights.membership_weights),
            hidden=hidden,
        )


def _sample_users(training: Training, max_events: int) -> Training:
    """`training` with a seeded sample of its users who have about `max_events` events, if there are more."""
    priorities = compute_sample_priorities(training.log.user_keys, training.trials.seed)
    users = training.users & (priorities * training.events.sum() < max_events)
    return replace(training, users=users) if users.any() else training


def _select_inputs(
    training: Training, replay: TermReplay, batches: Sequence[Batch], excluded: Collection[str]
) -> _Selection:
    signal_terms = replay.signals.term_names if replay.signals else ()
    terms = [name for name in (*TERM_NAMES, *signal_terms) if name not in excluded]
    contexts = [name for name in CONTEXT_NAMES if name not in excluded]
    design = build_design(training, replay, batches, terms=terms, contexts=contexts)
    scaler = DesignScaler.from_design(design)
    (varying,) = scaler.context_scale.nonzero()
    screened = screen_type_terms(scaler.scale_in_place(design), terms)
    design = design.compact_terms(screened).select_contexts(varying)
    scaler = scaler.select_columns(screened, np.arange(len(contexts)))
    terms = [terms[index] for index in screened]
    term_costs = np.where(np.isin(terms, list(PERCEIVED_TERMS)), _PERCEIVED_TERM_COST, 1.0)
    if np.median(training.trials.set_sizes) > _LARGE_SET_SIZE:
        term_costs[np.isin(terms, list(PAIRWISE_TERMS))] = _PAIRWISE_TERM_COST
        term_costs[np.isin(terms, ["category_like_latest"])] = _LATEST_PAIRWISE_TERM_COST
    kept_terms, kept_varying, start = select_inputs(design, term_costs)
    kept_contexts = varying[kept_varying]
    return _Selection(
        terms=tuple(terms[index] for index in kept_terms),
        contexts=tuple(contexts[index] for index in kept_contexts),
        scaler=scaler.select_columns(kept_terms, kept_contexts),
        start=start,
    )


def _compute_behaviour_means(encoded_log: EncodedLog, batches: Sequence[Batch]) -> dict[str, float]:
    """The mean of each behaviour statistic over all transitions of the batches' users."""
    users = np.unique([user for batch in batches for user in batch.user]).astype(np.intp)
    events = encoded_log.find_user_events(users)
    transitions = encoded_log.encode_transitions(events, dict.fromkeys(BEHAVIOUR_STATISTICS, 0.0))
    sums, counts = transitions.sum(axis=0, dtype=np.float64).reshape(2, -1)
    return dict(zip(BEHAVIOUR_STATISTICS, (sums / counts.clip(1)).tolist(), strict=True))
