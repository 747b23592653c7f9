"""The state of one worker: its store connection and its caches."""

from explorank.data.memory import Memory
from explorank.data.records import AUTO_MODEL_NAME, FALLBACK_MODEL_NAME
from explorank.models.population import PopulationStatistics
from explorank.service.engine.activity import ActivityBuffer
from explorank.service.engine.exposures import ExposureBuffer
from explorank.service.engine.registry import install_models
from explorank.service.engine.sequence.buffer import ChoiceBuffer
from explorank.service.engine.sequence.cache import PopulationCache
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.user_state import UserStateCache
from explorank.service.errors import UnavailableError
from explorank.service.responses import Readiness
from explorank.service.settings import Settings
from explorank.service.stores import open_store


class Service:
    """The first argument of every operation. All of its state is a cache of the store.

    `memory` holds the catalogue, and is shared with the instance's other processes.
    """

    def __init__(self, settings: Settings, memory: Memory | None = None) -> None:
        self.settings = settings
        self.store = open_store(settings.store)
        self.user_cache = UserStateCache(self.store, max_bytes=settings.cache_mb << 20)
        self.population_cache = PopulationCache(self.store)
        self.choice_buffer = ChoiceBuffer(self.store)
        self.exposure_buffer = ExposureBuffer(self.store, refresh_state=self.get_shared_state)
        self.activity_buffer = ActivityBuffer(self.store)
        self.uncounted_ratings = 0  # stored by this worker, and not yet added to the store's count
        self._shared_state = SharedStateCache(self.store, memory or Memory(), on_erasure=self._evict_users)
        self._models_installed = False

    def get_shared_state(self) -> SharedStateCache:
        """Return the up-to-date shared state."""
        shared_state = self._shared_state
        shared_state.refresh_state()
        if not self._models_installed or FALLBACK_MODEL_NAME not in shared_state.models:
            install_models(shared_state, self.settings)
            self._models_installed = True
        return shared_state

    def refresh_population(self) -> None:
        """Bring the shared state and the population statistics up to date, and load the default model's."""
        shared_state = self.get_shared_state()
        self.population_cache.refresh_statistics(shared_state)
        self.population_cache.get_statistics(shared_state.get_model())

    def get_choice_statistics(self) -> PopulationStatistics | None:
        """Return the default model's population statistics or, if it has none, those of `auto`."""
        shared_state = self.get_shared_state()
        models = [shared_state.get_model(), shared_state.get_model(AUTO_MODEL_NAME)]
        positioned = next(filter(None, map(self.population_cache.get_statistics, models)), None)
        return positioned.statistics if positioned else None

    def check_readiness(self) -> Readiness:
        """Raise UnavailableError unless the store can keep ratings safely, and load the shared state."""
        health = self.store.check_health()
        if health.errors:
            raise UnavailableError("; ".join(dict.fromkeys(health.errors)))
        self.population_cache.get_statistics(self.get_shared_state().get_model())
        return Readiness(status="ok", warnings=list(dict.fromkeys(health.warnings)))

    def _evict_users(self, erasure_document: str | None) -> None:
        self.user_cache.evict_group(erasure_document)
        self.exposure_buffer.evict_group(erasure_document)
