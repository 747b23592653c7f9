"""Freezes the formats of a release: `python -m tests.compatibility.freeze PROGRAM DOCS OUTPUT`.

PROGRAM is the release's `explorank` executable, with the extra `analysis`, and DOCS is its `docs` directory.
OUTPUT is a new directory such as `tests/compatibility/format_2`. Never regenerate an existing one: it stands
for the data that users already have. The script uses only the command line and HTTP.
"""

import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.compatibility import probes, snapshots
from tests.servers import ExplorankServer, RedisServer, wait_until

USER_COUNT = 60
MARKET_SIZE = 12


def run_program(program, *arguments):
    return subprocess.run(
        [program, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def call_api(http, method, path, body=None):
    response = http.request(method, path, json=body)
    assert response.is_success, response.text
    return response.json() if response.content else None


def write_log_and_models(run_command, directory):
    """Simulate a log whose items have three versions, and fit one model of each kind to it."""
    log = directory / "log"
    options = (f"--users={USER_COUNT}", f"--items={MARKET_SIZE}", "--markets=2", "--cuisines=4", "--orders=6")
    options += ("--days=21", "--unrated=0.1", "--plant=habit=0.4")
    run_command("simulate", "city", "-o", log, *options)
    (log / "users.csv").unlink()
    (log / "model.json").unlink()
    (directory / "models").mkdir()
    for name, model in {"gp": "gp-ucb", "bmt": "bmt-ucb", "learned": "learned"}.items():
        run_command("fit", log, "--model", model, "-o", directory / "models" / f"{name}.json")


def build_all_terms_model(http, fitted):
    """Give a fitted learned model every term and context that the release knows, with random weights."""
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    properties = schemas["Learned"]["properties"]
    terms = properties["terms"]["items"]["enum"]
    contexts = properties["contexts"]["items"]["enum"]
    habits = [name for name in contexts if f"{name}_lately" in contexts]
    rng = np.random.default_rng(0)
    items = [f"r{index}" for index in range(2 * MARKET_SIZE) if index % 5]

    def sample_table(scale, *shape):
        return rng.uniform(-scale, scale, shape).round(2).tolist()

    salient = [
        {"feature": name, "values": [mean - scale, mean, mean + scale], "ranks": [0.1, 0.6, 0.9]}
        for name, mean, scale in zip(
            fitted["features"], fitted["feature_mean"], [0.3, 0.2, 90, 1], strict=True
        )
    ]
    learned = {
        "space": fitted["learned"]["space"] | {"salient": salient},
        "terms": terms,
        "contexts": contexts,
        "context_range": [[-3] * len(contexts), [5] * len(contexts)],
        "weights": sample_table(0.03, len(terms), len(contexts)),
        "type_weights": sample_table(0.2, 3, len(terms)),
        "type_evidence": sample_table(0.2, 3, len(contexts)),
        "habits": dict.fromkeys(habits, 0.3),
        "popularity": {
            "period": 3600,
            "half_lives": [5, 50, 500],
            "until": 1_706_745_600,  # 2024-02-01, after the last event of the log
            "items": items,
            "counts": np.abs(sample_table(9, len(items), 3)).tolist(),
        },
        "tastes": {"items": items, "vectors": sample_table(0.5, len(items), 3)},
    }
    return fitted | {"learned": learned}


def log_decisions(http):
    """Log decisions under every policy and model. Most are softmax draws, which `offpolicy` needs."""
    rng = np.random.default_rng(0)
    softmax_draw = {"model": "explore", "policy": "softmax", "top_k": 1}
    other_requests = [
        {"model": model, "policy": policy, "top_k": 3}
        for model in ("default", "bmt", "learned")
        for policy in ("ucb", "softmax", "thompson")
    ]
    for index, request in enumerate([softmax_draw] * 130 + other_requests):
        user = {"user_id": f"u{index % USER_COUNT}"}
        body = user | request | {"market": f"m{index % 2}", "seed": index, "log": True}
        ranking = call_api(http, "POST", "/v1/rank", body)
        if index % 10 != 9:
            event = {"item_id": ranking["options"][-1]["item_id"], "decision_id": ranking["decision_id"]}
            rating = None if index % 10 == 8 else int(rng.integers(2, 6))
            call_api(http, "POST", "/v1/ratings", user | event | {"rating": rating})


def write_edited_history(http):
    """Store every kind of log entry for one user, and return the fields that cite a pending decision."""

    def post_rating(event_id, item_id, rating, **fields):
        event = {"user_id": "edited", "event_id": event_id, "item_id": item_id, "rating": rating}
        call_api(http, "POST", "/v1/ratings", event | fields)

    def log_ranking(**fields):
        body = {"user_id": "edited", "model": "default", "log": True} | fields
        return {"decision_id": call_api(http, "POST", "/v1/rank", body)["decision_id"]}

    post_rating("plain", "r0", 5, timestamp="2024-01-20T00:00:00Z")
    post_rating("late", "r1", None)
    post_rating("0b8f6c1e-3d52-4a7b-9c1d-5e2f7a9b4c60", "r2", 2)
    post_rating("0123456789abcdef0123456789abcdef", "r3", 4, features={"price": 1 / 3}, market="m1")
    post_rating("corrected", "r4", 1, **log_ranking(market="m0", top_k=5))
    post_rating("deleted", "r5", 1)
    post_rating("unrated", "r6", None, timestamp="2024-01-20T00:00:00Z")
    post_rating("out of order", "r7", 3, timestamp="2024-01-02T00:00:00Z", rated_at="2024-01-03T00:00:00Z")
    citation = log_ranking(candidates=["r0", {"item_id": "r1", "features": {"price": 2}}, probes.INLINE_ITEM])
    post_rating("inline", rating=5, text="A stall.", **probes.INLINE_ITEM, **citation)
    post_rating("late", "r1", 4)
    call_api(http, "PATCH", "/v1/ratings", {"user_id": "edited", "event_id": "corrected", "rating": 4})
    call_api(http, "DELETE", "/v1/ratings?user_id=edited&event_id=deleted")

    # The ratings above now refer to an old version of r1, and to a deleted item.
    item = {"item_id": "r1", "features": [1.9, 3.5, 40, 2], "market": ["m0", "m1"], "text": "Refurbished."}
    call_api(http, "PUT", "/v1/items", {"items": [item | {"prior_mean": 3.9}]})
    call_api(http, "DELETE", "/v1/items/r2")
    log_ranking(candidates=["r0", "r1", probes.INLINE_ITEM], model="learned")
    return {"item_id": "r8", **log_ranking(market="m0")}


def reopen_closed_items(http):
    """Make the whole first market available, so that later events can name its items."""
    for index in range(MARKET_SIZE):
        if http.get(f"/v1/items/r{index}").status_code == 404:
            item = {"item_id": f"r{index}", "features": [1, 4.2, 50, 0], "market": "m0"}
            call_api(http, "PUT", "/v1/items", {"items": [item]})


def write_other_users(http):
    """Store a history so long that Redis indexes it, an id that needs escaping, and an erasure."""
    ratings = [
        {
            "user_id": "long",
            "event_id": f"long-{index}",
            "item_id": f"r{index * 7 % 11}",
            "rating": 1 + index % 5,
        }
        | {"timestamp": 1_705_708_800 + index}
        for index in range(66)
    ]
    ratings += [
        {"user_id": user_id, "item_id": "r3", "rating": 2} for user_id in (probes.ESCAPED_USER_ID, "erased")
    ]
    assert not call_api(http, "POST", "/v1/ratings/batch", {"ratings": ratings})["refused"]
    call_api(http, "DELETE", "/v1/users/erased")


def populate_store(http, directory):
    """Add models, decisions and edits to the imported log. Return the fields that cite a pending decision."""
    gp, bmt, fitted = (
        json.loads((directory / "models" / f"{name}.json").read_text()) for name in ("gp", "bmt", "learned")
    )
    learned = build_all_terms_model(http, fitted)
    (directory / "models" / "learned_all_terms.json").write_text(
        json.dumps(learned, separators=(",", ":")) + "\n"
    )
    learned["learned"]["popularity"]["period"] = 2  # so that the store gets versions with updated counts
    for name, model_file in [
        ("default", {"beta": 2}),
        ("bmt", bmt),
        ("learned", learned),
        ("explore", gp | {"tau": 1}),
        ("deleted", {"learner": "bmt"}),
    ]:
        call_api(http, "PUT", f"/v1/models/{name}", model_file)
    call_api(http, "DELETE", "/v1/models/deleted")
    reopen_closed_items(http)
    write_other_users(http)
    wait_for_recount(http)
    log_decisions(http)
    call_api(http, "POST", "/v1/models/default/rollback", {})
    call_api(http, "PUT", "/v1/split", {"weights": {"default": 2, "bmt": 1, "learned": 1}})
    pending_decision = write_edited_history(http)
    wait_for_recount(http)
    return pending_decision


def wait_for_recount(http):
    """Wait until the learned model has counted every event, after which its popularity no longer changes."""
    last_event_time = time.time()
    wait_until(
        lambda: http.get("/v1/models/learned").json()["learned"]["popularity"]["until"] > last_event_time
    )


def copy_examples(docs_directory, directory):
    (directory / "examples").mkdir()
    for page in sorted(docs_directory.glob("*.md")):
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
            (directory / "examples" / f"{page.stem}.txt").write_text("".join(blocks), "utf-8")


def freeze_release(program, docs_directory, directory, work_directory):
    run_command = partial(run_program, program)
    start_server = partial(ExplorankServer, workers=1, program=[program])
    directory.mkdir()
    copy_examples(docs_directory, directory)
    write_log_and_models(run_command, directory)

    data_directory = work_directory / "store"
    store_options = ("--data-dir", data_directory, *probes.NO_EXPIRY)
    run_command("import", directory / "log", *store_options)
    startup_options = ("--model", directory / "models" / "gp.json", "--rating-range", 1, 5)
    with start_server(work_directory, *store_options, *startup_options) as server:
        pending_decision = populate_store(server.http, directory)
    snapshots.save_results(pending_decision, directory, "pending_decision")
    snapshots.save_sqlite(data_directory, directory)
    run_command("export", "-o", directory / "export", *store_options)
    with RedisServer(work_directory / "redis") as redis:
        run_command("import", directory / "export", "--redis-url", redis.url, *probes.NO_EXPIRY)
        snapshots.save_redis(redis.client, directory)

    with start_server(work_directory, *store_options) as server:
        snapshots.save_results(probes.probe_reads(server.http), directory, "reads")
        snapshots.save_results(probes.probe_writes(server.http, pending_decision), directory, "writes")
        snapshots.save_results(probes.probe_metrics(server.http), directory, "metrics")
    with start_server(work_directory / "empty") as server:
        snapshots.save_results(probes.probe_openapi(server.http), directory, "openapi")
        snapshots.save_results(probes.probe_model_files(server.http, directory), directory, "model_files")
    for name, probe in probes.COMMAND_PROBES.items():
        (work_directory / name).mkdir()
        snapshots.save_results(probe(run_command, directory, work_directory / name), directory, name)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary_directory:
        freeze_release(*(Path(argument).absolute() for argument in sys.argv[1:]), Path(temporary_directory))
