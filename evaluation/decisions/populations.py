"""The population statistics of a model at each logged decision."""

from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from explorank.data.choice_sequence import (
    ChoiceCollector,
    PositionedStatistics,
    StatisticsLoader,
    get_snapshot_time,
)
from explorank.data.records import Decision, Event
from explorank.models.model import Model
from explorank.models.population import PopulationStatistics

_CACHED_STATE_COUNT = 8


class LoggedPopulation:
    """The statistics with which a model version served its decisions. Ascending positions are fastest."""

    def __init__(self, loader: StatisticsLoader) -> None:
        self._loader = loader
        self._state: PositionedStatistics | None = None

    def get_statistics(self, decision: Decision) -> PopulationStatistics:
        """Return the statistics at the position that `decision` recorded."""
        position = decision.sequence_position
        earlier = self._state if self._state and self._state.position <= position else None
        self._state = self._loader.load_statistics(position, earlier)
        return self._state.statistics


class CounterfactualPopulation:
    """The statistics that a model would have had: its snapshot, plus the later choices before a decision."""

    def __init__(
        self, model: Model, snapshot: PopulationStatistics, histories: Iterable[Sequence[Event]]
    ) -> None:
        until = get_snapshot_time(model.population)
        self._collector = ChoiceCollector()
        for history in histories:
            indices = [index for index, choice in enumerate(history) if until is None or choice.time > until]
            self._collector.add_choices(history, indices)
        self._choices = self._collector.sort_choices()
        self._times = self._collector.get_times(self._choices)
        self._snapshot = snapshot
        self._recent_states: deque[PopulationStatistics] = deque(maxlen=_CACHED_STATE_COUNT)

    def get_statistics(self, decision: Decision) -> PopulationStatistics:
        """Return the statistics just before the time that `decision` predicted for."""
        choice_count = int(self._times.searchsorted(min(decision.prediction_time, decision.time)))
        states = [state for state in self._recent_states if state.position <= choice_count]
        state = max(states, key=attrgetter("position"), default=self._snapshot)
        if state.position < choice_count:
            state = self._collector.apply_choices(state, self._choices[state.position : choice_count])
            self._recent_states.append(state)
        return state
