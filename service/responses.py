"""What the client gives back. `openapi.yaml` describes each field; unknown ones are ignored."""

from datetime import datetime

from msgspec import Struct


class ModelLabel(Struct, frozen=True):
    """A version of a model."""

    name: str
    version: int
    fitted: bool


class PastVersion(ModelLabel, frozen=True):
    """A version, and how it came about."""

    stored_at: datetime
    derived: bool


class Belief(Struct, frozen=True):
    """What a user expects of an item."""

    mean: float
    sd: float


class ItemBelief(Belief, frozen=True):
    """A belief about a named item."""

    item_id: str


class Receipt(Struct, frozen=True):
    """A rating that is safely stored. The last four fields come with `explain`."""

    event_id: str
    version: int
    decision_found: bool | None = None
    before: Belief | None = None
    after: Belief | None = None
    prediction_error: float | None = None
    model: ModelLabel | None = None


class Mover(Struct, frozen=True):
    """A past rating, and what it adds to an option's mean."""

    event_id: str
    item_id: str
    rating: float
    effect: float


class Explanation(Struct, frozen=True):
    """score = prior + learned + bonus."""

    prior: float
    learned: float
    bonus: float
    ratings: list[Mover]
    terms: dict[str, float] | None = None


class Option(ItemBelief, frozen=True):
    """A ranked item."""

    score: float
    probability: float
    tried: bool
    propensity: float | None = None
    explanation: Explanation | None = None


class UserState(Struct, frozen=True):
    """What an answer about a user rests on."""

    version: int
    model: ModelLabel
    ratings_used: int
    history_truncated: bool


class Ranking(UserState, frozen=True):
    """The options, best first."""

    options: list[Option]
    explore_probability: float
    decision_id: str | None = None


class StoredItem(Struct, frozen=True, omit_defaults=True):
    """An item as the service holds it."""

    item_id: str
    features: dict[str, float] = {}
    market: str | list[str] | None = None
    category: str | None = None
    prior_mean: float | None = None
    text: str | None = None


class Choice(StoredItem, frozen=True, kw_only=True):
    """A choice, its rating, and what the call said of the item."""

    event_id: str
    rating: float | None
    timestamp: datetime
    rated_at: datetime | None = None
    decision_id: str | None = None


class User(UserState, frozen=True):
    """A user's history in time order, and their beliefs."""

    user_id: str
    ratings: list[Choice]
    beliefs: list[ItemBelief]
    types: list[float] | None = None


class Health(Struct, frozen=True):
    """The service is well."""

    status: str
    warnings: list[str] = []
    demo: bool | None = None
