"""Workers that share one `Memory`. The oracle is a dictionary, or a worker that has its own copy."""

import random
from dataclasses import replace

import pytest
from pytest import approx

from explorank.data import catalogue as catalogue_module
from explorank.data import item_log
from explorank.data.item_table import ItemTable
from explorank.data.memory import Memory
from explorank.models import candidates
from explorank.service.compaction.compactor import compact_store
from explorank.service.engine import shared_state
from explorank.service.errors import UnavailableError


@pytest.fixture
def memory():
    return Memory()


def create_item(rng, item_id):
    features = {name: rng.random() for name in "xyz"}
    features |= rng.choice([{}, {"colour": rng.choice(["red", "blue"])}, {f"rare{rng.randrange(40)}": 1.0}])
    market = rng.choice([None, "north", ["north", "south"]])
    return {"item_id": item_id, "features": features, "market": market, "category": rng.choice([None, "é"])}


def rank_items(api, **fields):
    return api.get_option_values("probability", market="north", model="gp-ucb", **fields)


def test_workers_agree_with_the_store_after_random_changes(start_worker, memory, monkeypatch):
    monkeypatch.setattr(shared_state, "_PAGE_SIZE", 7)
    monkeypatch.setattr(shared_state, "LEASE_SECONDS", 0)
    monkeypatch.setattr(item_log, "_BLOCK_ROWS", 5)
    monkeypatch.setattr(item_log, "_MIN_ROWS_TO_COMPACT", 8)
    monkeypatch.setattr(catalogue_module, "_MAX_DECODED_ROWS", 25)
    rng = random.Random(0)
    workers = [start_worker(memory=memory) for _ in range(3)]
    oracle = start_worker()
    workers[0].put_items({"first": {"x": 0, "y": 0, "z": 0}}, market="north")
    workers[0].post_rating("first", 5)
    expected = {}
    generations = set()
    for _ in range(30):
        writer = rng.choice([*workers, oracle])
        item_ids = [f"i{number}" for number in rng.sample(range(30), rng.randrange(1, 12))]
        if rng.random() < 0.3:
            for item_id in expected.keys() & item_ids:
                writer.request_json("DELETE", f"/v1/items/{item_id}")
                del expected[item_id]
        else:
            expected |= {item_id: create_item(rng, item_id) for item_id in item_ids}
            writer.request_json("PUT", "/v1/items", {"items": [expected[item_id] for item_id in item_ids]})
            writer.post_rating(item_ids[0], rng.randrange(1, 6))
        if rng.random() < 0.2:
            workers[0] = start_worker(memory=memory)
        reader = rng.choice(workers)
        assert rank_items(reader) == approx(rank_items(oracle), rel=1e-4)
        north_ids = {item_id for item_id, item in expected.items() if "north" in (item["market"] or "north")}
        assert rank_items(reader).keys() == {"first", *north_ids}
        assert rank_items(reader, candidates=[*item_ids, "first"]).keys() - {"first"} == (
            expected.keys() & item_ids
        )
        assert rank_items(reader, filter={"market": "south", "category": "é"}).keys() == {
            item_id for item_id, item in expected.items() if item["category"] and item["market"] != "north"
        }
        generations.add(reader.service.get_shared_state().catalogue.log.layout.generation)
    assert len(generations) > 2


def test_new_worker_reads_no_item_and_computes_no_cached_points(start_worker, memory, monkeypatch):
    api = start_worker(memory=memory)
    api.put_items({f"i{n}": [n] for n in range(3000)})
    api.post_rating("i7", 5)
    expected = api.post_rank(top_k=3)
    row_counts = []
    augment = candidates.augment_float32
    monkeypatch.setattr(candidates, "_BLOCK_ROWS", 100)
    monkeypatch.setattr(candidates, "augment_float32", lambda x: row_counts.append(len(x)) or augment(x))
    other_api = start_worker(memory=memory)
    monkeypatch.delattr(type(other_api.service.store), "read_changes")
    assert other_api.post_rank(top_k=3) == expected
    assert sum(row_counts) <= 100  # one block gives the shapes of the arrays


def test_worker_finishes_a_load_that_another_one_abandoned(start_worker, memory, monkeypatch):
    monkeypatch.setattr(shared_state, "_PAGE_SIZE", 5)
    monkeypatch.setattr(shared_state, "_LONG_LOAD_SIZE", 5)
    start_worker().put_items({f"i{n}": [n] for n in range(40)})
    api, failing_api = start_worker(memory=memory), start_worker(memory=memory)
    read_changes = api.service.store.read_changes

    def read_first_pages(after_version, limit):
        if after_version >= 15:
            raise UnavailableError("the connection was lost")
        return read_changes(after_version, limit)

    def read_after_other_worker(*arguments):
        failing_api.request_error("GET", "/v1/items", status=503)
        monkeypatch.setattr(api.service.store, "read_changes", read_changes)
        return read_changes(*arguments)

    monkeypatch.setattr(failing_api.service.store, "read_changes", read_first_pages)
    monkeypatch.setattr(api.service.store, "read_changes", read_after_other_worker)
    for reader in api, failing_api:
        assert rank_items(reader).keys() == {f"i{n}" for n in range(40)}


def test_models_with_other_scales_do_not_share_points(start_worker, memory):
    first_api, second_api, oracle = start_worker(memory=memory), start_worker(memory=memory), start_worker()
    first_api.put_items({f"i{n}": [n] for n in range(20)})
    first_api.post_rating("i7", 5)
    for api, scale in (first_api, 1), (second_api, 5):
        api.put_model(feature_scale=scale, length_scale=1)
        assert api.get_option_values("mean") == approx(oracle.get_option_values("mean"))


def test_interrupted_append_leaves_no_trace(start_worker, memory):
    api, writer = start_worker(memory=memory), start_worker()
    api.put_items({"a": [0]}, market="north")
    catalogue = api.service.get_shared_state().catalogue
    stray_items = ItemTable.from_items(catalogue.get_items([catalogue.get_version("a")]) * 3, [97, 98, 99])
    catalogue.log.append_changes(
        stray_items, catalogue.find_current_rows(["a"]), version=99
    )  # and is then killed
    writer.put_items({"b": [1]})
    for reader in api, start_worker(memory=memory):
        assert rank_items(reader) == rank_items(writer) == approx({"a": 0.5, "b": 0.5})


@pytest.mark.parametrize("keeps_last_document", [False, True])
def test_workers_follow_a_compaction_that_another_instance_ran(start_worker, memory, keeps_last_document):
    idle_api, writer = start_worker(memory=memory), start_worker()
    idle_api.put_items({"a": [0], "b": [1], "c": [2]})
    idle_state = idle_api.service.get_shared_state()
    idle_state.publish_value("setting", "old")
    if keeps_last_document:
        idle_state.publish_documents({"item:c": b""})
    writer.put_items({"a": [3], "new": [4]})
    writer.request_json("DELETE", "/v1/items/b")
    writer.service.get_shared_state().publish_value("setting", "new")
    writer.post_rating("a", 5)
    assert compact_store(writer.service, None).item_versions_removed
    for reader in start_worker(memory=memory), idle_api:
        assert reader.post_rank() == writer.post_rank()
        assert reader.service.get_shared_state().values["setting"] == "new"
    assert (idle_state.catalogue.size > len(idle_state.catalogue)) == keeps_last_document  # not loaded again


@pytest.mark.parametrize("store_settings", ["redis"], indirect=True)
def test_new_worker_does_not_take_the_items_of_a_flushed_redis(
    start_worker, memory, shared_redis, store_settings
):
    old_api = start_worker(memory=memory)
    old_api.put_items({"a": [0], "b": [1]})
    shared_redis.client.flushall()
    start_worker(replace(store_settings)).put_items({f"new{n}": {"z": n} for n in range(40)})
    for reader in start_worker(memory=memory), old_api:
        assert rank_items(reader).keys() == {f"new{n}" for n in range(40)}
