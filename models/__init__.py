"""Learners, choice rules and policies on arrays. `docs/models.md` has the formulas and examples."""

from explorank.models.array_api import Beliefs, Options, predict
from explorank.models.defaults import complete, summarise_ratings
from explorank.models.errors import ExplorankError, InputError
from explorank.models.model import Model
from explorank.models.model_file import read_model_file
from explorank.models.predictor import Prediction

__all__ = [
    "Beliefs",
    "ExplorankError",
    "InputError",
    "Model",
    "Options",
    "Prediction",
    "complete",
    "predict",
    "read_model_file",
    "summarise_ratings",
]
