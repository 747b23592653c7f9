"""Replays a model's learner on a log: the posterior mean and sd of each candidate at each step."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.batches import ItemHistories, PointHistories, PointTable, compute_distances
from explorank.models.choice_terms import compute_term_columns
from explorank.models.errors import InputError
from explorank.models.interfaces import NO_OVERRIDES, Moments, Overrides
from explorank.models.model import Model
from explorank.models.predictor import Predictor
from explorank.models.priors import MarketCodes, build_prior_table, compute_market_means
from explorank.training.replay.batch import Batch


class MomentReplay:
    """A model bound to a log's catalogue, reusable for any number of that log's batches.

    `allows_float32` is that of `PointTable`.
    """

    def __init__(self, model: Model, log: EventLog, *, allows_float32: bool = False) -> None:
        items = log.items
        self.model = model
        self.log = log
        self.predictor = Predictor(model)
        self._market_means = compute_market_means(model, log.markets)
        self._priors = build_prior_table(
            model,
            ids=items.ids.to_numpy()[items.item],
            own_means=items.prior_mean,
            markets=MarketCodes(log.markets, items.markets.values, items.markets.lengths),
        )
        if model.uses_features:
            self._feature_columns = find_feature_columns(model, log)
            points = model.scale_features(items.features[:, self._feature_columns])
            self.point_table = PointTable(points, allows_float32=allows_float32)

    def compute_moments(self, batch: Batch, overrides: Overrides = NO_OVERRIDES) -> Moments:
        """Return the mean and sd, each (B, S, M)."""
        return PreparedBatch(self, batch).compute_moments(overrides)

    def compute_term_columns(self, batch: Batch, names: Iterable[str]) -> dict[str, Floats]:
        """Return the column (B, S, M) of each of the `CHOICE_TERMS` in `names`."""
        return compute_term_columns(PreparedBatch(self, batch), names)

    def compute_logits(
        self,
        batch: Batch,
        moments: Moments,
        overrides: Overrides = NO_OVERRIDES,
        *,
        extra_logits: Floats | None = None,
    ) -> Floats:
        """Return `Predictor.compute_logits` for the candidates of `batch`. It overwrites `moments`."""
        return self.predictor.compute_logits(
            moments,
            PreparedBatch(self, batch),
            overrides=overrides,
            penalty=batch.penalty,
            extra_logits=extra_logits,
        )

    def predict_chosen_rating(self, batch: Batch, moments: Moments) -> Moments:
        """Return the predictive mean and sd (B, S) of the chosen item's rating, including noise."""
        variance = batch.select_chosen(moments.sd) ** 2 + self.model.noise_variance
        return Moments(batch.select_chosen(moments.mean), np.sqrt(variance))

    def get_prior_means(self, rows: Ints, market: Ints) -> Floats:
        """Return the prior mean m₀ of catalogue `rows` in `market` (−1 for none). The arguments broadcast."""
        return self._priors.select(rows, self._market_means[market])

    def find_shifted_rows(self, rows: Ints) -> Mask:
        """Return whether the prior mean of each of the catalogue `rows` comes from `Model.prior_mean`."""
        return self._priors.depends_on_market[rows]

    def get_candidate_prior_means(self, batch: Batch) -> Floats:
        """Return the prior mean of each candidate; broadcasts to (B, S, M)."""
        candidates = batch.candidates
        return self.get_prior_means(candidates.rows, candidates.market[:, None])[candidates.set_index]

    def compute_residuals(self, events: Ints) -> Floats:
        """Return y − m₀ of `events`, with 0 for an unrated event."""
        log = self.log
        prior_means = self._priors.select(
            log.item_row[events],
            self._market_means[log.market[events]],
            overrides=log.get_item_prior_mean(events),
        )
        return np.where(np.isnan(log.rating[events]), 0.0, log.rating[events] - prior_means)

    def get_event_points(self, events: Ints) -> Floats:
        """Return the scaled features that the chosen items had at `events`."""
        if self.log.inline_feature_names:
            return self.model.scale_features(self.log.get_features(events)[..., self._feature_columns])
        return self.point_table.points[self.log.item_row[events]]


class PreparedBatch:
    """A `Batch` as a `HistoryBatch` and a `ChoiceHistory`. Caches what does not depend on `Overrides`."""

    def __init__(self, replay: MomentReplay, batch: Batch) -> None:
        self._replay = replay
        self._batch = batch

    @cached_property
    def _prior_means(self) -> Floats:
        return self._replay.get_candidate_prior_means(self._batch)

    @cached_property
    def point_histories(self) -> PointHistories:
        """The rated points of each history, in the order in which their ratings became known."""
        batch = self._batch
        rated = batch.rating_order[:, : batch.known.max()]
        return PointHistories(
            self._replay.get_event_points(rated),
            self._compute_residuals(rated),
            batch.known,
            self._replay.point_table,
            batch.options,
        )

    @cached_property
    def item_histories(self) -> ItemHistories:
        """The rated items of each history, in the order in which their ratings became known."""
        batch = self._batch
        rated = batch.rating_order[:, : batch.known.max()]
        return ItemHistories(
            rated_items=batch.log.item[rated],
            residuals=self._compute_residuals(rated),
            known=batch.known,
            items=batch.distinct_items[1],
        )

    @cached_property
    def item_totals(self) -> tuple[Floats, Floats]:
        """The rating counts and the residual sums of each history's distinct items, each (B, S, P)."""
        batch = self._batch
        counts = batch.sum_by_item(np.ones(batch.events.shape))
        return counts, _map_leading_axis(batch.sum_by_item, self._compute_residuals(batch.events), ndim=2)

    def scatter_items(self, values: Floats, fill: Floats | float) -> Floats:
        """Expand `values` (B, S, P) to the candidates (B, S, M)."""
        return _map_leading_axis(partial(self._batch.scatter_to_candidates, fill=fill), values, ndim=3)

    def mark_last_choice(self) -> Floats:
        """Return 1 for the candidate that was chosen just before each step, and 0 for the others."""
        batch = self._batch
        last_items: Ints = np.where(batch.steps > 0, batch.log.item[batch.trials - 1], -1)
        return np.asarray(batch.log.items.item[batch.options] == last_items[..., None], np.float64)

    def measure_distances(self) -> Floats:
        """Return each candidate's distance from the choice just before each step, in scaled features."""
        batch = self._batch
        replay = self._replay
        distances = compute_distances(
            replay.get_event_points(batch.trials - 1), replay.point_table, batch.options
        )
        distances *= replay.model.length_scale * (batch.steps > 0)[:, None]
        return distances

    def count_choices(self) -> Floats:
        """Return how often each candidate was chosen before each step."""
        return self._batch.scatter_to_candidates(self._batch.tried.astype(np.float64), 0.0)

    def compute_moments(self, overrides: Overrides = NO_OVERRIDES) -> Moments:
        """Return the mean, prior included, and the sd, as new arrays of shape (B, S, M)."""
        mean, sd = self._replay.predictor.replay(self, overrides)
        mean += self._prior_means
        return Moments(mean, sd)

    def compute_shiftable_moments(self, overrides: Overrides = NO_OVERRIDES) -> tuple[Floats, Floats, Floats]:
        """Return the mean, the sd, and the mean's derivative by a shift of `prior_mean` in every market."""
        (mean, prior_weight), sd = self._replay.predictor.replay(self._with_shift, overrides)
        mean += self._prior_means
        prior_weight += self._is_shifted
        return mean, sd, prior_weight

    @cached_property
    def _is_shifted(self) -> Mask:
        return self._replay.find_shifted_rows(self._batch.options)

    @cached_property
    def _with_shift(self) -> PreparedBatch:
        return _ShiftedBatch(self._replay, self._batch)

    def _compute_residuals(self, events: Ints) -> Floats:
        return self._replay.compute_residuals(events)


class _ShiftedBatch(PreparedBatch):
    """A batch whose residuals (2, B, T) are y − m₀, and their derivative by a shift of `prior_mean`."""

    def _compute_residuals(self, events: Ints) -> Floats:
        log = self._batch.log
        is_shifted = self._replay.find_shifted_rows(log.item_row[events]) & np.isnan(
            log.get_item_prior_mean(events)
        )
        return np.stack([super()._compute_residuals(events), -1.0 * is_shifted])


def _map_leading_axis(function: Callable[[Floats], Floats], values: Floats, *, ndim: int) -> Floats:
    """Apply `function`, which takes `ndim` axes, to `values` or to each entry of their additional axis."""
    return function(values) if values.ndim == ndim else np.stack(list(map(function, values)))


def find_feature_columns(model: Model, log: EventLog) -> Ints:
    """Return the log's column of each of the model's features. A model that names none uses them all."""
    columns = {name: index for index, name in enumerate(log.items.feature_names)}
    if missing := [name for name in model.features if name not in columns]:
        raise InputError(
            f"the model needs the feature {missing[0]!r}, which the log lacks; add it to the items"
        )
    if not columns:
        raise InputError(
            "a GP needs features; pass --items with numeric columns, or name some with --features"
        )
    return np.array([columns[name] for name in model.features or columns], np.intp)
