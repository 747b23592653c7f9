"""The interface for a custom model: a function from `Training` to `Scorer`, which `evaluate` accepts.

`explorank.training.estimators.baselines` has examples.
"""

from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.replay.batch import Batch

__all__ = ["Batch", "Forecast", "Scorer", "Training"]
