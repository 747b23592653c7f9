"""The batched form of the cold-start choice rule."""

import numpy as np

from explorank.models.model import Model
from explorank.models.popular_ucb import compute_popularity_logits
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.learned.population import PopulationReplay
from explorank.training.replay.batch import Batch
from explorank.training.replay.moments import MomentReplay


def build_popular_ucb_scorer(model: Model, training: Training) -> Scorer:
    """Return the scorer of a complete model with a `popularity_weight`, which matches the service."""
    log = training.log
    replay = MomentReplay(model, log, allows_float32=True)
    population = PopulationReplay.from_model(model, training.trials)

    def forecast_batch(batch: Batch) -> Forecast:
        moments = replay.compute_moments(batch)
        rating, rating_sd = replay.predict_chosen_rating(batch, moments)
        slots = np.broadcast_to(population.item_slots[log.items.item[batch.options]], batch.shape)
        view = population.select_events(batch.trials[batch.scored])
        popularity = np.zeros(batch.shape)
        popularity[batch.scored] = compute_popularity_logits(model, view, slots[batch.scored])
        return Forecast(replay.compute_logits(batch, moments, extra_logits=popularity), rating, rating_sd)

    return Scorer(forecast_batch)
