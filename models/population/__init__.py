"""Statistics of all users' choices that follow the event stream: popularity, item age and transitions."""

from explorank.models.population.statistics import PopulationStatistics, encode_delta
from explorank.models.population.transitions import TRANSITION_WINDOW

__all__ = ["TRANSITION_WINDOW", "PopulationStatistics", "encode_delta"]
