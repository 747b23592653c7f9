"""`Predictor`: the one path from a history to predictions, and the registry of choice rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.batches import ChoiceHistory, HistoryBatch, ItemPool, NextStepBatch
from explorank.models.candidates import Candidates, History
from explorank.models.choice import (
    ChoiceRule,
    RankingInputs,
    RuleState,
    Scores,
    UcbSoftmax,
    add_lapses,
    compute_ucb,
)
from explorank.models.choice_terms import CHOICE_TERMS, TermSoftmax
from explorank.models.dislikes import DislikePenalty, Dislikes
from explorank.models.interfaces import NO_OVERRIDES, Moments, Overrides, Posterior, get_parameter
from explorank.models.keys import KeySet
from explorank.models.labels import FeatureValues
from explorank.models.learned.rule import LearnedRule
from explorank.models.learners import get_learner_type
from explorank.models.model import Model
from explorank.models.popular_ucb import PopularUcb
from explorank.models.population import PopulationStatistics
from explorank.models.population.snapshot import EMPTY_POPULATION

# A model has the first rule that applies to it. To add a rule, implement `ChoiceRule` and list it here.
CHOICE_RULES: dict[str, type[ChoiceRule]] = {
    "learned": LearnedRule,
    "popular-ucb": PopularUcb,
    "term-softmax": TermSoftmax,
    "ucb-softmax": UcbSoftmax,
}

_CANDIDATE_OVERHEAD = 1000  # the fixed cost of one candidate, in multiplications
_EMPTY_STATISTICS = PopulationStatistics.from_file(EMPTY_POPULATION)


def get_choice_rule_name(model: Model) -> str:
    """Return the key of the model's rule in `CHOICE_RULES`."""
    return next(name for name, rule in CHOICE_RULES.items() if rule.applies_to(model))


@dataclass(eq=False, slots=True)
class UserState:
    """Everything that predictions need from one user's history. It does not reference the history."""

    predictor: Predictor
    posterior: Posterior
    rule_state: RuleState | None
    tried_keys: KeySet
    choice_count: int
    rating_count: int
    target_keys: KeySet | None = None  # `History.target_keys`
    dislikes: Dislikes | None = None

    @property
    def first_rating_index(self) -> int:
        """The index in `History.rating_order` of the first rating that the posterior uses."""
        return self.posterior.first_rating_index

    @property
    def nbytes(self) -> int:
        """The approximate memory use of the posterior and the choice rule's state, in bytes."""
        rule_bytes = self.rule_state.nbytes if self.rule_state else 0
        return self.posterior.nbytes + rule_bytes + (self.dislikes.nbytes if self.dislikes else 0)

    @property
    def class_probabilities(self) -> Floats | None:
        """The probability of each latent class, or None if the choice rule has no classes."""
        return self.rule_state.class_probabilities if self.rule_state else None

    def find_tried(self, keys: NDArray[Any]) -> Mask:
        """Return whether the user has ever chosen each of the items with these `keys`."""
        return (self.target_keys or self.tried_keys).find_members(keys)

    def compute_influence(self, candidates: Candidates) -> Floats:
        """Return the contribution of each rating in use to each candidate's mean − m₀, shape (N, ratings)."""
        return self.posterior.compute_influence(candidates)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The posterior and the choice probability of N candidates, in the order given.

    Attributes
    ----------
    mean : ndarray of shape (N,)
        The posterior mean, in rating units.
    sd : ndarray of shape (N,)
        The posterior standard deviation, in rating units. It excludes the rating noise.
    score : ndarray of shape (N,)
        The upper confidence bound, mean + β · sd.
    probability : ndarray of shape (N,)
        The probability that the user chooses each candidate. It sums to 1.
    log_probability : ndarray of shape (N,)
        Its natural logarithm, which is finite even where `probability` underflows.
    dislike_decrease : ndarray of shape (N,), optional
        What the user's dislikes of similar items have subtracted from `mean` and `score`.
    logits : ndarray of shape (N,), optional
        For a model with a `lapse_rate`, the logits of its softmax. Unlike `probability`, they still order
        candidates that would be chosen only in a lapse.
    joint : ndarray of shape (K, N), optional
        For a learned model, log p(latent class, candidate).
    """

    mean: Floats
    sd: Floats
    score: Floats
    probability: Floats
    log_probability: Floats = field(repr=False)
    dislike_decrease: Floats | None = field(repr=False, default=None, kw_only=True)
    state: UserState = field(repr=False)
    candidates: Candidates = field(repr=False)
    population: PopulationStatistics = field(repr=False)
    _explain_terms: Callable[[Ints], list[dict[str, float]]] | None = field(repr=False)
    _compute_log_like: Callable[[], Floats] | None = field(repr=False, default=None)
    logits: Floats | None = field(repr=False, default=None)
    joint: Floats | None = field(repr=False, default=None)

    @cached_property
    def tried(self) -> Mask:
        """Whether the user has ever chosen each candidate, shape (N,)."""
        return self.state.find_tried(self.candidates.keys)

    @cached_property
    def log_value(self) -> Floats:
        """The natural logarithm of `value`, shape (N,)."""
        return (
            self.log_probability + self._compute_log_like()
            if self._compute_log_like
            else self.log_probability
        )

    @property
    def value(self) -> Floats:
        """The probability that the user chooses each candidate and likes it, shape (N,).

        It equals `probability`, unless the model is a learned one that was fitted to ratings.
        """
        return np.asarray(np.exp(self.log_value))

    @property
    def explore_probability(self) -> float:
        """The probability of choosing a candidate that the user has never chosen."""
        if self.candidates.sample_weights:  # a shortlist has every tried candidate
            return max(1 - float(self.probability @ self.tried), 0.0)
        return min(float(self.probability.dot(~self.tried)), 1.0)

    @property
    def order(self) -> Ints:
        """The indices of the candidates by descending score, shape (N,)."""
        return np.argsort(-self.score, kind="stable")

    def compute_term_contributions(self, indices: Ints) -> list[dict[str, float]] | None:
        """Decompose the utility of some candidates into the choice rule's terms.

        Parameters
        ----------
        indices : ndarray of int
            Indices of candidates.

        Returns
        -------
        list of dict, or None
            For each index, each term's contribution relative to the average candidate. None if the choice
            rule has no terms.
        """
        return self._explain_terms(indices) if self._explain_terms else None


class Predictor:
    """A model, resolved once into a `Learner` and a `ChoiceRule`.

    Shapes: N candidates; in a batch, B histories, T choices, S steps and M candidates at a step.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.learner = get_learner_type(model.learner)(model)

    @cached_property
    def choice_rule(self) -> ChoiceRule:
        """The model's choice rule. It is built on first use, because batched replay does not need it."""
        return CHOICE_RULES[get_choice_rule_name(self.model)](self.model)

    @cached_property
    def population(self) -> PopulationStatistics | None:
        """The population statistics at the model file's snapshot, or None if the model reads none."""
        if self.model.population:
            return PopulationStatistics.from_file(self.model.population)
        return _EMPTY_STATISTICS if self.model.popularity_weight else None

    @cached_property
    def _dislike_penalty(self) -> DislikePenalty:
        return DislikePenalty(self.model)

    def build_user_state(self, history: History, previous: UserState | None = None) -> UserState:
        """Condition on `history`. `previous`, an earlier state under any model, only saves work."""
        reusable = previous.posterior if previous and previous.predictor.model is self.model else None
        return UserState(
            predictor=self,
            posterior=self.learner.compute_posterior(history, reusable),
            rule_state=self.choice_rule.build_state(history),
            tried_keys=history.tried_keys,
            choice_count=len(history.ratings),
            rating_count=len(history.rating_order),
            target_keys=history.target_keys,
            dislikes=self._dislike_penalty.encode_dislikes(history.dislikes) if history.dislikes else None,
        )

    def extend_user_state(self, state: UserState, history: History) -> UserState:
        """Condition `state` on `history`, whose choices and ratings all follow those of `state`.

        `history` has the user's current features, and either all of their dislikes or, if none is new, none.
        """
        dislikes = self._dislike_penalty.encode_dislikes(history.dislikes) if history.dislikes else None
        target_keys = history.target_keys
        return UserState(
            predictor=self,
            posterior=state.posterior.extend(history),
            rule_state=self.choice_rule.build_state(history, state.rule_state),
            tried_keys=state.tried_keys.union(history.tried_keys),
            choice_count=state.choice_count + len(history.ratings),
            rating_count=state.rating_count + len(history.rating_order),
            target_keys=state.target_keys.union(target_keys) if state.target_keys and target_keys else None,
            dislikes=dislikes or state.dislikes,
        )

    def predict(
        self,
        state: UserState,
        candidates: Candidates,
        *,
        time: float | None = None,
        population: PopulationStatistics | None = None,
        context: FeatureValues | None = None,
    ) -> Prediction:
        """Return the posterior and the choice probability of each candidate.

        `time` is the moment to predict for, in seconds since 1970; by default a typical gap after the last
        choice. `population` is `self.population` advanced by later choices; by default the snapshot.
        `context` describes the request, as in `/v1/rank`.
        """
        (mean, sd), decrease = self._compute_moments(state, candidates)
        score = compute_ucb(mean, sd, self.model.beta)
        population = population or self.population or _EMPTY_STATISTICS
        inputs = RankingInputs(
            candidates, Scores(mean, sd, score), state.tried_keys, time, population, context, decrease
        )
        log_probability, explain_terms, compute_log_like, logits, joint = (
            self.choice_rule.compute_probabilities(state.rule_state, inputs)
        )
        return Prediction(
            mean=mean,
            sd=sd,
            score=score,
            probability=np.exp(log_probability),
            log_probability=log_probability,
            dislike_decrease=decrease,
            state=state,
            candidates=candidates,
            population=population,
            _explain_terms=explain_terms,
            _compute_log_like=compute_log_like,
            logits=logits,
            joint=joint,
        )

    def predict_moments(self, state: UserState, candidates: Candidates) -> Moments:
        """Return the posterior mean, including m₀ and dislikes, and the standard deviation, each (N,)."""
        return self._compute_moments(state, candidates)[0]

    def _compute_moments(self, state: UserState, candidates: Candidates) -> tuple[Moments, Floats | None]:
        blocks = list(map(state.posterior.predict, candidates.split_blocks()))
        residual, sd = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks, strict=True))
        mean = candidates.prior_means + residual
        if state.dislikes is None or not len(mean):
            return Moments(mean, sd), None
        decrease = self._dislike_penalty.compute_decrease(state.dislikes, candidates)
        return Moments(mean - decrease, sd), decrease

    def estimate_cost(self, state: UserState, candidate_count: int) -> int:
        """Return the approximate number of multiplications that `predict` needs."""
        per_candidate = state.posterior.prediction_cost + _CANDIDATE_OVERHEAD
        return candidate_count * per_candidate * self.choice_rule.cost_factor

    def replay(self, batch: HistoryBatch, overrides: Overrides = NO_OVERRIDES) -> Moments:
        """Return mean − m₀ and the standard deviation at every step, as new arrays of shape (B, S, M)."""
        return self.learner.replay_batch(batch, overrides)

    def compute_logits(
        self,
        moments: Moments,
        history: ChoiceHistory,
        *,
        overrides: Overrides = NO_OVERRIDES,
        penalty: Floats | None = None,
        extra_logits: Floats | None = None,
    ) -> Floats:
        """Return the finite logits (B, S, M) of the UCB softmax with its terms and lapses.

        It overwrites `moments`, the largest arrays of a replay. `penalty` is −inf for a column that is not a
        candidate, and 0 otherwise. `extra_logits` are added before the lapses.
        """
        get_value = partial(get_parameter, self.model, overrides, ndim=3)
        logits, bonus = moments
        bonus *= get_value("beta")
        logits += bonus
        logits *= 1 / get_value("tau")
        for name, compute_column in CHOICE_TERMS.items():
            if (weight := get_value(name)).any():
                logits += weight * compute_column(history)
        if extra_logits is not None:
            logits += extra_logits
        lapse_rate = get_value("lapse_rate")
        return add_lapses(logits, lapse_rate, penalty) if lapse_rate.any() else logits

    def predict_next(
        self,
        pool: ItemPool,
        *,
        chosen: Ints,
        ratings: Floats,
        offered: Ints,
        overrides: Overrides = NO_OVERRIDES,
    ) -> Moments:
        """Return the moments (B, M), including m₀, of `offered` (B or 1, M) for B simulated users.

        The users gave `ratings` (B, T; NaN: unrated) to `chosen`. `chosen` and `offered` are rows of `pool`.
        """
        batch = NextStepBatch(
            pool, chosen=chosen, ratings=ratings, offered=offered, length_scale=self.model.length_scale
        )
        residual, sd = self.replay(batch, overrides)
        return Moments(pool.get_prior_means(offered) + residual[:, 0], sd[:, 0])

    def compute_next_logits(
        self,
        pool: ItemPool,
        *,
        chosen: Ints,
        ratings: Floats,
        offered: Ints,
        overrides: Overrides = NO_OVERRIDES,
        available: Mask | None = None,
        extra_logits: Floats | None = None,
    ) -> Floats:
        """Return the logits (B, M) of the users in `predict_next`, with −inf where `available` is false."""
        batch = NextStepBatch(
            pool, chosen=chosen, ratings=ratings, offered=offered, length_scale=self.model.length_scale
        )
        residual, sd = self.replay(batch, overrides)
        residual[:, 0] += pool.get_prior_means(offered)
        penalty = None if available is None else np.where(available, 0.0, -np.inf)[:, None]
        logits = self.compute_logits(
            Moments(residual, sd),
            batch,
            overrides=overrides,
            penalty=penalty,
            extra_logits=None if extra_logits is None else extra_logits[:, None],
        )
        return (logits if penalty is None else logits + penalty)[:, 0]
