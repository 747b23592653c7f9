"""Predictions from plain arrays, for callers with no service and no log files."""

from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from explorank.models.candidates import Candidates, History, ItemArrays, ItemCache, ItemColumns
from explorank.models.errors import InputError
from explorank.models.model import Model
from explorank.models.predictor import Prediction, Predictor


class Options:
    """Candidates that are validated and scaled once, for any number of users.

    Large predictions from an `Options` use float32 where its error is bounded well below 1e-4.

    Parameters
    ----------
    model : Model
        The model that will score the candidates.
    options : array_like or DataFrame
        For the GP, features of shape (N, d), with NaN for a missing value. A data frame is read by
        `model.features`, if there are any. For the BMT, N item ids. The values are copied.

    Raises
    ------
    InputError
        If `options` has the wrong shape or an infinite value, or if the model needs item ids that features
        do not carry: it has `learned`, or it is a GP with `item_means`.
    """

    def __init__(self, model: Model, options: ArrayLike) -> None:
        self.model = model
        self._input = _ArrayInput(model, options, "options", allow_float32=True)


class Beliefs:
    """One user's posterior, computed once for any number of predictions.

    Parameters
    ----------
    model : Model
        The learner and the choice rule.
    chosen : array_like or DataFrame
        The user's T choices, oldest first: features of shape (T, d) for the GP, or item ids for the BMT.
    ratings : array_like of shape (T,)
        The rating of each choice. NaN marks an unrated choice, which counts as tried and leaves the
        posterior unchanged.

    Raises
    ------
    InputError
        If `ratings` does not match `chosen`, or for the reasons listed under `Options`.
    """

    def __init__(self, model: Model, chosen: ArrayLike, ratings: ArrayLike) -> None:
        self.model = model
        self._chosen = _ArrayInput(model, chosen, "chosen")
        values = np.asarray(ratings, np.float64)
        if values.shape != self._chosen.shape[:1]:
            message = f"must have the shape {self._chosen.shape[:1]}, like `chosen`, got {values.shape}"
            raise InputError(message, "ratings")
        if np.isinf(values).any():
            raise InputError("must contain only finite numbers or NaN, got infinity", "ratings")
        self._predictor = Predictor(model)
        self._state = self._predictor.build_user_state(History(self._chosen.candidates, values))

    def predict(self, options: Options | ArrayLike) -> Prediction:
        """Score candidates for this user.

        Parameters
        ----------
        options : Options, array_like or DataFrame
            N candidates, in the same form as `chosen`. Anything but an `Options` is scored in float64.

        Returns
        -------
        Prediction
            The posterior and the choice probability of each candidate.

        Raises
        ------
        InputError
            If the shape or the columns differ from those of `chosen`, or if an `Options` was built for
            another `Model` object.
        """
        if not isinstance(options, Options):
            offered = _ArrayInput(self.model, options, "options")
        elif options.model is self.model:
            offered = options._input
        else:
            raise InputError(
                "were prepared for another model; pass the same `Model` object to both", "options"
            )
        chosen = self._chosen
        if chosen.shape[0] and offered.shape[0] and offered.shape[1:] != chosen.shape[1:]:
            raise InputError(
                f"must have the {chosen.shape[1]} features of `chosen`, got shape {offered.shape}", "options"
            )
        if (
            not self.model.features
            and offered.columns
            and chosen.columns
            and offered.columns != chosen.columns
        ):
            raise InputError(f"must have the columns {chosen.columns}, got {offered.columns}", "options")
        return self._predictor.predict(self._state, offered.candidates)


def predict(model: Model, chosen: ArrayLike, ratings: ArrayLike, options: Options | ArrayLike) -> Prediction:
    """Score candidates for one user, as ``Beliefs(model, chosen, ratings).predict(options)``.

    Parameters
    ----------
    model : Model
        The learner and the choice rule.
    chosen : array_like or DataFrame
        The user's T choices, oldest first: features of shape (T, d) for the GP, or item ids for the BMT.
    ratings : array_like of shape (T,)
        The rating of each choice, or NaN if it is unrated.
    options : Options, array_like or DataFrame
        N candidates, in the same form as `chosen`.

    Returns
    -------
    Prediction
        The posterior and the choice probability of each candidate.

    Raises
    ------
    InputError
        If the arrays do not match each other or the model. Its `field` names the invalid argument.
    """
    return Beliefs(model, chosen, ratings).predict(options)


class _ArrayInput:
    """A validated copy of the caller's argument `name`, as `Candidates`."""

    def __init__(self, model: Model, items: ArrayLike, name: str, *, allow_float32: bool = False) -> None:
        _validate_model(model)
        self.columns = [column for column in getattr(items, "columns", ()) if isinstance(column, str)]
        table: ItemColumns
        if model.uses_features:
            array = _read_features(model, items, self.columns, name)
            table = _FeatureRows(array)
        else:
            array = np.array(items)
            if array.ndim != 1:
                raise InputError(f"must be a list of item ids, got shape {array.shape}", name)
            ids = array.astype(str) if model.item_means else array
            table = ItemArrays(ids=ids, keys=array, features=np.empty((len(array), 0)))
        self.shape = array.shape
        cache = ItemCache(model, table)
        # Explicit rows are scaled a block at a time, in the CPU cache. An `Options` keeps all of its points.
        rows = None if allow_float32 or len(array) <= cache.block_rows else np.arange(len(array))
        self.candidates = Candidates(cache, rows, allow_float32=allow_float32)


class _FeatureRows:
    """`ItemColumns` for items without ids. Rows with equal features are the same item."""

    prior_means = markets = categories = None

    def __init__(self, features: NDArray[Any]) -> None:
        self.features = features
        self.ids = np.arange(len(features))

    @cached_property
    def keys(self) -> NDArray[Any]:
        """The bytes of each row, with −0.0 normalised to 0.0."""
        rows = np.add(self.features, 0.0, dtype=np.float64, order="C")
        return np.ndarray(len(rows), (np.void, rows.itemsize * rows.shape[1]), rows)


def _validate_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"must be a `Model`, got {type(model).__name__}; `complete` builds one from a model file", "model"
        )
    if model.learned or (model.item_means and model.uses_features):
        raise InputError(
            "has `learned` or `item_means`, which need the items' ids; use `replay_log` or the service",
            "model",
        )


def _read_features(model: Model, items: ArrayLike, columns: list[str], name: str) -> NDArray[Any]:
    if model.features and columns:
        if missing := [feature for feature in model.features if feature not in columns]:
            raise InputError(f"has no column {missing[0]!r}, which is one of the model's features", name)
        items = cast(Any, items)[list(model.features)]
    array = np.array(items, order="C")
    feature_count = len(model.feature_scale) or len(model.features)
    if array.shape == (0,):
        return np.empty((0, feature_count or 1))
    if array.ndim != 2 or feature_count not in (0, array.shape[1]):
        raise InputError(
            f"must have the shape (rows, {feature_count or 'features'}), got {array.shape}", name
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"must contain numbers, got dtype {array.dtype}", name)
    # The sum of squares is a faster test, which most arrays pass.
    if array.dtype.kind == "f" and not np.isfinite(np.vdot(array, array)) and np.isinf(array).any():
        raise InputError("must contain only finite numbers, or NaN for a missing value, got infinity", name)
    return array
