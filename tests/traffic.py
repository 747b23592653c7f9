"""Seeded traffic that uses every part of the service, for the tests of export, restore and replay."""

import itertools
import uuid
from contextlib import closing, contextmanager

import numpy as np
from click.testing import CliRunner

from explorank.cli.main import explorank
from explorank.data.times import get_current_time
from explorank.service.engine import registry
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import delete_item, put_items
from explorank.service.engine.models import set_split
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, RecordedEvent, amend_rating, record_ratings
from explorank.service.engine.service import Service
from explorank.service.engine.statistics import update_rating_summary
from explorank.service.engine.users import erase_user
from explorank.service.settings import Settings, StoreSettings

USERS = ["007", "7", "NA", "a/b", "{a}", "用户", "%", "it's", " padded ", "=1+1", "u\n2", "z"]
MARKETS = ["north", "south"]


@contextmanager
def open_service(store, **settings):
    """Open a service without HTTP, on `StoreSettings` or on SQLite in a directory."""
    store = store if isinstance(store, StoreSettings) else StoreSettings(data_dir=store)
    service = Service(Settings(store, **settings))
    with closing(service.store):
        yield service


def run_command(*arguments, exit_code=0):
    """Run a command and return its output. An ExplorankError propagates."""
    result = CliRunner().invoke(explorank, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def run_before_call(monkeypatch, store, method_name, action, call_index=0):
    """Run `action` once, just before a call of a store's method, as if the caller had paused there."""
    method = getattr(store, method_name)
    call_indices = itertools.count()

    def call_method(*arguments, **options):
        if next(call_indices) == call_index:
            action()
        return method(*arguments, **options)

    monkeypatch.setattr(store, method_name, call_method)


def shrink_log_limits(monkeypatch):
    """Make a log of over 6 events take the paths of a very long one, and every batch a few events long."""
    for name, value in {
        "stores.log_snapshot.LOG_PAGE_SIZE": 4,
        "stores.log_snapshot._MAX_SHORT_LOG_LENGTH": 6,
        "stores.log_snapshot._OUTPUT_PAGE_SIZE": 5,
        "transfer.event_table._MAX_SMALL_USER_EVENTS": 6,
        "transfer.event_table._PAGE_SIZE": 7,
        "transfer.event_writer.EVENT_BATCH_SIZE": 5,
        "transfer.export._BATCH_BYTES": 500,
    }.items():
        monkeypatch.setattr(f"explorank.service.{name}", value)
    monkeypatch.setattr("explorank.data.export.reader._BATCH_ROW_COUNT", 7)
    monkeypatch.setattr("explorank.data.logs.disk_log._BATCH_ROW_COUNT", 50)


def record_rating(service, user_id, item, rating, **fields):
    item = ItemInput(item) if isinstance(item, str) else item
    (recorded,) = record_ratings(service, [RatingRequest(user_id, item, rating, **fields)])
    assert isinstance(recorded, RecordedEvent), recorded


class TrafficGenerator:
    """`responses` has each logged response by (user id, decision id).

    `stale_decisions` has the keys of those whose history was amended later.
    """

    def __init__(self, service, seed):
        self.service = service
        self.rng = np.random.default_rng(seed)
        self.feature_names = ["x", "y"]
        self.responses = {}
        self.stale_decisions = set()
        self.unrated_choices = []
        self.available_ids = {f"i{n}" for n in range(14)}
        put_items(service, [self.make_item(item_id) for item_id in sorted(self.available_ids)])
        for name, file in {
            "markets": {"prior_mean": {"north": 4.0, "south": 2.5}, "item_means": {"i3": 1.5}, "tau": 0.7},
            "offset": {"offset_variance": 0.5, "features": ["y"], "beta": -0.3},
        }.items():
            registry.store_model(service.get_shared_state(), name, file)

    def choose_random(self, options):
        return options[self.rng.integers(len(options))]

    def make_item(self, item_id):
        values = self.rng.normal(size=len(self.feature_names)).round(self.choose_random([2, 12]))
        return ItemInput(
            item_id,
            dict(zip(self.feature_names, values.tolist(), strict=True)),
            self.choose_random([None, "north", "south", MARKETS]),
            self.choose_random([None, "thai", "pizza"]),
            self.choose_random([None, None, 3.25]),
            self.choose_random([None, 'a "text"\n']),
        )

    def run_steps(self, steps):
        for step in range(steps):
            self.choose_random(
                [self.rank_and_choose] * 7
                + [self.send_late_rating, self.send_backdated_rating, self.change_shared_state]
            )(self.choose_random(USERS))
            if step == steps // 2:
                self.feature_names.append("added later")
                put_items(
                    self.service, [self.make_item(item_id) for item_id in sorted(self.available_ids)[::2]]
                )
                self.amend_after_ranking(USERS[0], 1.0)
                self.amend_after_ranking(USERS[1], None)
                erase_user(self.service, USERS[2])
                self.responses = {
                    key: response for key, response in self.responses.items() if key[0] != USERS[2]
                }
                self.unrated_choices = [
                    choice for choice in self.unrated_choices if choice[0] not in USERS[:3]
                ]
                set_split(self.service, {"default": 1, "bmt-ucb": 1})
                update_rating_summary(self.service, self.service.get_shared_state())
        rank_candidates(self.service, RankRequest("decisions only", candidates=[], log=True))
        return self

    def rank_and_choose(self, user_id):
        catalogue_ids = self.rng.choice(sorted(self.available_ids), 5, replace=False).tolist()
        inline = [
            self.make_item(self.choose_random(["p", "q"])),
            ItemInput(catalogue_ids[0], {"x": 0.5}),
            *catalogue_ids[1:],
        ]
        candidates = self.choose_random([None, catalogue_ids, inline])
        request = RankRequest(
            user_id,
            candidates,
            self.choose_random(MARKETS + [None] * bool(candidates)),
            exclude=self.choose_random([None, catalogue_ids[1:2]]),
            top_k=self.choose_random([None, 1, 1, 3]),
            model=self.choose_random([None, None, "markets", "offset", "bmt-mean"]),
            policy=self.choose_random(["ucb", "softmax", "softmax", "thompson"]),
            seed=len(self.responses),
            log=True,
        )
        response = rank_candidates(self.service, request)
        self.responses[user_id, response.decision_id] = response
        if self.rng.random() < 0.2:
            return
        item_id = self.choose_random([option.item_id for option in response.options] + catalogue_ids[-1:])
        item = (
            inline[0]
            if item_id in ("p", "q")
            else self.choose_random([item_id, ItemInput(item_id, {"y": 0.25})])
        )
        event_id = self.choose_random(
            [str(uuid.UUID(bytes=self.rng.bytes(16))), f"order {len(self.responses)} {get_current_time()}"]
        )
        rating = self.choose_random([None, 1.0, 2.5, 4.0, 5.0])
        record_rating(
            self.service,
            user_id,
            item,
            rating,
            event_id=event_id,
            decision_id=int(response.decision_id, 16),
        )
        if rating is None:
            self.unrated_choices.append((user_id, item_id, event_id))

    def send_late_rating(self, _):
        if self.unrated_choices:
            user_id, item_id, event_id = self.unrated_choices.pop(0)
            record_rating(self.service, user_id, item_id, 3.0, event_id=event_id)

    def send_backdated_rating(self, user_id):
        record_rating(
            self.service,
            user_id,
            self.choose_random(sorted(self.available_ids)),
            2.0,
            timestamp=get_current_time() - 10**9,
        )

    def change_shared_state(self, _):
        item_id = self.choose_random(sorted(self.available_ids))
        if self.rng.random() < 0.3 and len(self.available_ids) > 10:
            delete_item(self.service, item_id)
            self.available_ids.remove(item_id)
        elif self.rng.random() < 0.3:
            registry.store_model(self.service.get_shared_state(), "default", {"beta": self.rng.random()})
        else:
            put_items(self.service, [self.make_item(item_id)])

    def amend_after_ranking(self, user_id, rating):
        """Rate, rank, and then correct or delete that rating."""
        record_rating(self.service, user_id, min(self.available_ids), 5.0, event_id="mistake")
        response = rank_candidates(self.service, RankRequest(user_id, market="north", log=True))
        self.responses[user_id, response.decision_id] = response
        self.stale_decisions.add((user_id, response.decision_id))
        amend_rating(self.service, user_id, "mistake", rating)
