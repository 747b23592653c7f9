"""The items of a simulated city: restaurants that open and close, and whose four features drift."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.models.arrays import Floats, Ints, Mask

FEATURES = ("price", "mean_rating", "rating_count", "delivery_time")
START_TIME = np.datetime64("2024-01-01T00:00:00")

_CUISINES = (  # noqa: SIM905
    "Pizza Burgers Sushi Indian Thai Chinese Italian Mexican Lebanese Vietnamese Korean Greek Turkish "
    "Salads Chicken Desserts Breakfast Vegan Ramen Caribbean"
).split()
_TURNOVER_RATE = 0.05  # the fraction that opens late, and also the fraction that closes early


@dataclass(frozen=True)
class Restaurants:
    """I items in P periods. Row `period · I + item index` is one item's version in one period."""

    ids: NDArray[np.object_]  # (I,)
    market: Ints  # (I,) indices into `market_names`
    market_names: NDArray[np.object_]
    cuisine: Ints  # (I,)
    quality: Floats  # (I,) the expected rating, before rounding to 1 … 5
    rating_sd: Floats  # (I,) the noise of one user's ratings
    features: Floats  # (rows, 4)
    is_open: Mask  # (rows,)

    @cached_property
    def item_index(self) -> Ints:
        """The item of each row."""
        return np.arange(len(self.is_open)) % len(self.ids)

    @cached_property
    def market_rows(self) -> Ints:
        """The rows of each period and market, shape (P, markets, items per market)."""
        period_count = len(self.is_open) // len(self.ids)
        return np.arange(len(self.is_open)).reshape(period_count, len(self.market_names), -1)

    @cached_property
    def standardised_features(self) -> Floats:
        """The features with mean 0 and sd 1."""
        return np.asarray((self.features - self.features.mean(axis=0)) / (self.features.std(axis=0) + 1e-9))

    def to_frame(self, period_seconds: int) -> pd.DataFrame:
        """Return the items table. The last period has no `valid_to`, so that a service can rank its items."""
        (rows,) = self.is_open.nonzero()
        rows = rows[np.argsort(self.item_index[rows], kind="stable")]
        period, item_index = np.divmod(rows, len(self.ids))
        extra_names = [f"Cuisine {index + 1}" for index in range(len(_CUISINES), self.cuisine.max() + 1)]
        table = pd.DataFrame(self.features[rows], columns=list(FEATURES))
        table.insert(0, "item_id", self.ids[item_index])
        table["market"] = self.market_names[self.market[item_index]]
        table["category"] = np.array([*_CUISINES, *extra_names])[self.cuisine[item_index]]
        if len(self.market_rows) > 1:
            duration = np.timedelta64(period_seconds, "s")
            table["valid_from"] = START_TIME + period * duration
            table["valid_to"] = (table["valid_from"] + duration).where(period < len(self.market_rows) - 1)
        return table


def generate_restaurants(
    rng: np.random.Generator,
    *,
    market_count: int,
    market_size: int,
    cuisine_count: int,
    family_count: int,
    period_count: int,
) -> Restaurants:
    """Sample `market_size` items per market. Cuisines differ in price and speed, and markets in quality."""
    item_count = market_count * market_size
    market = np.repeat(np.arange(market_count), market_size)
    cuisine_weights = 1 / np.arange(2, cuisine_count + 2)
    cuisine = rng.choice(cuisine_count, item_count, p=cuisine_weights / cuisine_weights.sum())

    def sample_random_walk(sd: float) -> Floats:
        return rng.normal(0, sd, (period_count, item_count)).cumsum(axis=0)

    def sample_cuisine_effect(sd: float, sinusoid: np.ufunc) -> Floats:
        """Families lie evenly on a circle in the plane of price and delivery time."""
        effect = rng.normal(0, sd, cuisine_count)[cuisine]
        return np.asarray(2 * sd * sinusoid(2 * np.pi * cuisine / family_count)) if family_count else effect

    log_price = sample_cuisine_effect(0.2, np.cos) + rng.normal(-0.05, 0.25, item_count)
    delivery_time = sample_cuisine_effect(0.5, np.sin) + rng.normal(0, 0.85, item_count)
    quality = rng.normal(4.4, 0.1, market_count)[market] + 0.2 * log_price - 0.08 * delivery_time
    quality += rng.normal(0, 0.25, item_count)
    ratings_per_period = rng.lognormal(2, 0.8, item_count)
    initial_count = np.ceil(ratings_per_period * rng.uniform(5, 40, item_count))
    rating_count = initial_count + rng.poisson(ratings_per_period, (period_count, item_count)).cumsum(axis=0)
    sampling_error = (rng.normal(0, 0.7, item_count) + sample_random_walk(0.1)) / rating_count**0.5
    features = [
        np.exp(log_price + sample_random_walk(0.02)).clip(0.25, 2).round(2),
        (4.3 + 0.75 * (quality - 4.4) + sampling_error).clip(1, 5).round(2),
        rating_count,
        (delivery_time + sample_random_walk(0.08)).clip(-2, 3).round(2) + 0.0,  # the sum turns −0.0 into 0.0
    ]

    turnover_sample = rng.random(item_count)
    turnover_sample[np.arange(item_count) % market_size < 2] = 0.5  # two items per market are always open
    change_period = rng.integers(1, period_count, item_count) if period_count > 1 else np.zeros(item_count)
    is_before_change = np.arange(period_count)[:, None] < change_period
    opens_late = turnover_sample < _TURNOVER_RATE
    closes_early = (turnover_sample > 1 - _TURNOVER_RATE) & (change_period > 0)
    return Restaurants(
        ids=np.array([f"r{index}" for index in range(item_count)], object),
        market=market,
        market_names=np.array([f"m{index}" for index in range(market_count)], object),
        cuisine=cuisine,
        quality=quality,
        rating_sd=rng.uniform(0.4, 0.9, item_count),
        features=np.stack(features, axis=-1).reshape(-1, len(FEATURES)),
        is_open=~np.where(is_before_change, opens_late, closes_early).ravel(),
    )
