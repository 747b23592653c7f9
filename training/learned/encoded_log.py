"""A log's items, choices and transitions, encoded as the columns that the learned model reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from explorank.data.logs.event_log import EventLog
from explorank.data.logs.ragged import concatenate_ranges
from explorank.models.arrays import Floats, Ints
from explorank.models.keys import hash_ids
from explorank.models.learned.behaviour import (
    WINDOW_SIZE,
    Transitions,
    compute_behaviour_statistics,
    encode_transitions,
)
from explorank.models.learned.items import EncodedItems, FeatureSpace
from explorank.models.model import Model
from explorank.training.replay.moments import find_feature_columns

_BLOCK_VALUES = 1 << 20  # the size of the largest matrix of one block of transitions


class EncodedLog:
    """A log's catalogue rows and choices in a model's feature space. `space` is `learned.space`."""

    def __init__(self, model: Model, space: Mapping[str, Any], log: EventLog) -> None:
        items = log.items
        self.log = log
        self.space = FeatureSpace(model, space)
        self._feature_columns = find_feature_columns(model, log) if model.features else np.empty(0, np.intp)
        points, descriptors = self.space.encode_features(items.features[:, self._feature_columns])
        placeholder = np.empty((len(items.item), 0), np.float32)  # for columns that depend on the event
        self.catalogue = EncodedItems(
            keys=hash_ids(list(items.ids))[items.item],
            categories=_hash_categories(items.labels.get("category", pd.Series([None] * len(items.item)))),
            prior_means=placeholder,
            points=points,
            descriptors=descriptors,
            popularity=placeholder,
            embeddings=placeholder,
            slots=np.zeros(len(items.item), np.intp),
        )
        categories = log.extra_columns.get("category")
        self._event_categories = None if categories is None else _hash_categories(categories)

    def encode_choices(self, events: Ints) -> EncodedItems:
        """Return the chosen items, with the features and categories that they had at `events`."""
        items = self.catalogue.take(self.log.item_row[events])._replace(
            categories=self.get_categories(events)
        )
        if not self.log.inline_feature_names:
            return items
        distinct, inverse = np.unique(events, return_inverse=True)
        points, descriptors = self.space.encode_features(
            self.log.get_features(distinct)[:, self._feature_columns]
        )
        return items._replace(points=points[inverse], descriptors=descriptors[inverse])

    def get_categories(self, events: Ints) -> Ints:
        """Return the category keys that the chosen items had at `events`."""
        categories = self.catalogue.categories[self.log.item_row[events]]
        if self._event_categories is None:
            return categories
        return np.where(self._event_categories[events], self._event_categories[events], categories)

    def encode_transitions(self, events: Ints, population_means: Mapping[str, float]) -> Floats:
        """Encode the transitions of `events`, which must be whole histories in the order of the log."""
        block_size = max(_BLOCK_VALUES // (len(self._feature_columns) + WINDOW_SIZE), 8 * WINDOW_SIZE)
        encoded: list[Floats] = [np.empty((0, 2 * len(population_means)), np.float32)]
        for start in range(0, len(events), block_size):
            overlap = min(start, WINDOW_SIZE)
            block = events[start - overlap : start + block_size]
            transitions = Transitions(self.space, self.encode_choices(block), self.log.position[block])
            encoded.append(encode_transitions(transitions, population_means)[overlap:])
        return np.concatenate(encoded)

    def find_user_events(self, users: Ints) -> Ints:
        """Return all events of the sorted `users`."""
        users = users.astype(self.log.user.dtype)  # otherwise searchsorted converts the whole column
        begin = self.log.user.searchsorted(users)
        return concatenate_ranges(begin, self.log.user.searchsorted(users, side="right") - begin)


class UserSequences:
    """The transitions of `users` across their episodes, in time order, which may not be the log's order."""

    def __init__(self, encoded_log: EncodedLog, users: Ints, population_means: Mapping[str, float]) -> None:
        log = encoded_log.log
        self._population_means = population_means
        self._events = encoded_log.find_user_events(np.unique(users))
        user = log.user[self._events]
        order = np.lexsort((log.row[self._events], log.time[self._events], user))
        self._transitions = encoded_log.encode_transitions(self._events, population_means)[order]
        self._time_rank = order.argsort()
        self._earlier_counts = self._time_rank - user.searchsorted(user)

    def compute_behaviour(self, events: Ints) -> tuple[Ints, dict[str, Floats]]:
        """Return the user's number of choices before each of `events`, and their behaviour statistics."""
        indices = self._events.searchsorted(events)
        counts = self._earlier_counts[indices]
        return counts, compute_behaviour_statistics(
            self._transitions, self._population_means, self._time_rank[indices], counts
        )


def _hash_categories(categories: pd.Series[Any]) -> Ints:
    codes, names = pd.factorize(categories)
    return hash_ids([*names, None])[codes]
