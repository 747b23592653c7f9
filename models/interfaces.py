"""The `Learner` and `Posterior` interfaces, and the inputs that they read.

Learners work on residuals y − m₀. `Predictor` subtracts the prior mean m₀ from ratings, and adds it back to
predictions. Shapes: N candidates, T ratings, d features.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats
from explorank.models.batches import HistoryBatch

# Values that replace the `Model` fields of the same names in a batch. Each is one number or (B,).
type Overrides = Mapping[str, Floats | float]

NO_OVERRIDES: Overrides = MappingProxyType({})


class Moments(NamedTuple):
    """The posterior mean and standard deviation of each candidate, in rating units."""

    mean: Floats
    sd: Floats


class Hyperparameters(Protocol):
    """The attributes of a `Model` that learners read. `Model` imports the learners, not the reverse."""

    @property
    def kernel(self) -> str: ...
    @property
    def prior_variance(self) -> float: ...
    @property
    def offset_variance(self) -> float: ...
    @property
    def noise_variance(self) -> float: ...
    @property
    def length_scale(self) -> float: ...
    @property
    def prior_sd(self) -> float: ...
    @property
    def beta(self) -> float: ...
    @property
    def tau(self) -> float: ...


def get_parameter(model: Hyperparameters, overrides: Overrides, name: str, *, ndim: int = 1) -> Floats:
    """Return the override or else the model's value of `name` (None: 0), with the shape (B or 1, 1, …)."""
    value = overrides.get(name, getattr(model, name) or 0.0)
    return np.asarray(value, np.float64).reshape(-1, *[1] * (ndim - 1))


class Observations(Protocol):
    """The rated choices of a `History`, in the order in which the ratings became known."""

    @property
    def rated_keys(self) -> NDArray[Any]:
        """The items' keys, shape (T,)."""

    @property
    def rated_points(self) -> Floats:
        """The items' scaled features, shape (T, d)."""

    @property
    def residuals(self) -> Floats:
        """y − m₀, shape (T,)."""


class CandidateInputs(Protocol):
    """The attributes of `Candidates` that posteriors read. Each is computed on first access."""

    def __len__(self) -> int: ...

    @property
    def allow_float32(self) -> bool:
        """Whether a prediction may use float32 where its error is bounded."""

    @property
    def keys(self) -> NDArray[Any]:
        """The items' keys, shape (N,)."""

    @property
    def points(self) -> Floats:
        """The items' scaled features, shape (N, d)."""

    @property
    def augmented_points(self) -> Floats | None:
        """The cached `augment_float32(points)`, or None if predictions must use float64."""


class Posterior(Protocol):
    """The distribution of one user's residuals, given their ratings."""

    @property
    def first_rating_index(self) -> int:
        """The index of the first rating in use. Earlier ratings have left the window."""

    @property
    def prediction_cost(self) -> int:
        """The approximate number of multiplications that `predict` needs for each candidate."""

    @property
    def nbytes(self) -> int:
        """The approximate memory use, in bytes."""

    def extend(self, history: Observations) -> Posterior:
        """Return the posterior that also has the ratings of `history`, which became known later."""

    def predict(self, candidates: CandidateInputs) -> Moments:
        """Return mean − m₀ and the standard deviation, each of shape (N,)."""

    def sample_deviations(self, candidates: CandidateInputs, sd: Floats, rng: np.random.Generator) -> Floats:
        """Return one joint sample of value − mean, shape (N,). `sd` is the one that `predict` returned."""

    def compute_influence(self, candidates: CandidateInputs) -> Floats:
        """Return each rating's contribution to mean − m₀, shape (N, T − first_rating_index)."""


class Learner(Protocol):
    """A learning rule with fixed hyperparameters. The class attributes are its capabilities."""

    uses_features: ClassVar[bool]  # otherwise it identifies items by their keys alone
    parameters: ClassVar[tuple[str, ...]]  # the `Model` fields that it reads from `Overrides`
    supports_offset: ClassVar[bool]  # whether `offset_variance` may be above 0
    samples_jointly: ClassVar[bool]  # whether a sample of N candidates factorises an N × N covariance

    def __init__(self, model: Hyperparameters) -> None: ...

    def compute_posterior(self, history: Observations, previous: Any = None) -> Posterior:
        """Condition on `history`. `previous`, an earlier result under the same model, only saves work."""

    def replay_batch(self, batch: HistoryBatch, overrides: Overrides) -> Moments:
        """Return mean − m₀ and the standard deviation at every step, as new arrays of shape (B, S, M)."""
