"""The `ChoiceRule` interface, and the papers' rule: a softmax over upper confidence bounds."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.candidates import Candidates, History, SampleWeights
from explorank.models.keys import KeySet
from explorank.models.labels import FeatureValues
from explorank.models.linalg import find_max
from explorank.models.model import Model
from explorank.models.population import PopulationStatistics


class Scores(NamedTuple):
    """Each candidate's posterior mean, standard deviation and upper confidence bound, in rating units."""

    mean: Floats
    sd: Floats
    ucb: Floats


class RankingInputs(NamedTuple):
    """What a choice rule reads at each ranking, in addition to its cached state."""

    candidates: Candidates
    scores: Scores
    tried_keys: KeySet
    time: float | None  # the moment to predict for, in seconds since 1970
    population: PopulationStatistics
    context: FeatureValues | None = None
    dislike_decrease: Floats | None = None  # (N,): what the user's dislikes have subtracted from `scores`


class ChoiceProbabilities(NamedTuple):
    """The output of a choice rule for N candidates."""

    log_probability: Floats  # (N,)
    # For a rule with named terms: maps candidate indices to each term's contribution to their utilities.
    explain_terms: Callable[[Ints], list[dict[str, float]]] | None = None
    # For a rule that models liking: returns the log-probability that the user likes each candidate.
    compute_log_like: Callable[[], Floats] | None = None
    # For a rule with lapses, which round small probabilities into ties: the logits before the lapses.
    logits: Floats | None = None
    # For a rule with K latent classes: log p(class, candidate), shape (K, N).
    joint: Floats | None = None


class RuleState(Protocol):
    """What a choice rule keeps of one user's history."""

    @property
    def nbytes(self) -> int:
        """The approximate memory use, in bytes."""

    @property
    def class_probabilities(self) -> Floats | None:
        """The probability of each latent class, or None if the rule has no classes."""


class ChoiceRule(Protocol):
    """Maps a posterior and a history to the probability that the user chooses each candidate."""

    cost_factor: ClassVar[int]  # the cost of a prediction, relative to that of the posterior alone
    preserves_ucb_order: ClassVar[bool]  # whether sorting by probability equals sorting by UCB

    def __init__(self, model: Model) -> None: ...

    @staticmethod
    def applies_to(model: Model) -> bool:
        """Return whether `model` has this rule's parameters."""

    def build_state(self, history: History, earlier: Any = None) -> RuleState | None:
        """Compute what depends on the history alone. `earlier` is the state of the choices before it."""

    def compute_probabilities(self, state: Any, inputs: RankingInputs) -> ChoiceProbabilities:
        """Return the choice probabilities, given the `state` that `build_state` returned."""


class UcbSoftmax:
    """The `ChoiceRule` p = softmax((mean + β · sd) / τ)."""

    cost_factor: ClassVar[int] = 1
    preserves_ucb_order: ClassVar[bool] = True

    def __init__(self, model: Model) -> None:
        self._tau = model.tau

    @staticmethod
    def applies_to(model: Model) -> bool:
        return True

    def build_state(self, history: History, earlier: None = None) -> None:
        return None

    def compute_probabilities(self, state: None, inputs: RankingInputs) -> ChoiceProbabilities:
        ucb = inputs.scores.ucb
        return ChoiceProbabilities(
            log_softmax(ucb, self._tau, inputs.candidates.weights) if len(ucb) else ucb
        )


def compute_ucb(mean: Floats, sd: Floats, beta: float) -> Floats:
    """Return the upper confidence bound mean + β · sd. β = 0 is mean-greedy."""
    return mean + beta * sd


def log_softmax(score: Floats, tau: float, weights: Floats | None = None) -> Floats:
    """Return log softmax(score / τ) along the last axis. A score of −inf marks an unavailable candidate.

    `weights` (N,) say how often each candidate counts in the normaliser.
    """
    is_vector = score.ndim == 1
    shifted: Floats = score - (find_max(score) if is_vector else score.max(axis=-1, keepdims=True))
    shifted = shifted / tau
    masses: Floats = np.exp(shifted)
    if weights is not None:
        masses *= weights
    shifted -= np.log(np.add.reduce(masses, axis=-1, keepdims=not is_vector))
    return shifted


def add_lapses(
    logits: Floats,
    lapse_rate: Floats | float,
    penalty: Floats | None = None,
    *,
    sample: SampleWeights | None = None,
) -> Floats:
    """Return log((1 − ε) · softmax(logits) + ε / N) along the last axis, where ε is `lapse_rate`.

    `penalty` is −inf for a column that is not one of the N candidates, and 0 otherwise. The result is finite
    in those columns too. With `sample`, the columns are a weighted sample of the N candidates.
    """
    candidate_count: Ints | int = sample.total_count if sample else logits.shape[-1]
    if penalty is not None:
        candidate_count = (penalty == 0).sum(axis=-1, keepdims=True).clip(1)
        logits = np.maximum(logits + penalty, -1e300)
    deliberate: Floats = log_softmax(logits, 1.0, sample.weights if sample else None) + np.log1p(-lapse_rate)
    with np.errstate(divide="ignore"):
        uniform = np.log(lapse_rate / candidate_count)
    return np.asarray(np.logaddexp(deliberate, uniform))
