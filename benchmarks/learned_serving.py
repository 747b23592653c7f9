"""The time of `POST /v1/rank` under `learned`, against `gp-ucb`, on the catalogue of `movies`.

    python -m benchmarks.learned_serving [MODEL_FILE]

wrk requests the top 10 for 50 cached users, from one worker on Redis. Without a file, it fits one first.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.load_test import ROUND_COUNT
from benchmarks.measurement import DATA_DIRECTORY, has_public_data, print_table
from explorank.data.logs.event_log import EventLog
from explorank.evaluation import fit_model, read_log
from explorank.models import read_model_file
from tests.servers import ExplorankServer, RedisServer

RATING_COUNTS = (10, 50)
CANDIDATE_COUNTS = (1000, None)  # None is the whole catalogue
USER_COUNT = 50
SCRIPT = """
local requests, index = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request() index = index % #requests + 1; return requests[index] end
"""


def measure_milliseconds(url: str, directory: Path, bodies: list[dict]) -> float:
    (directory / "rank.lua").write_text(SCRIPT)
    (directory / "bodies").write_text("".join(json.dumps(body) + "\n" for body in bodies))
    command = [
        "wrk",
        "-t1",
        "-c4",
        "-d1s",
        "-s",
        directory / "rank.lua",
        f"{url}/v1/rank",
        directory / "bodies",
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report:
        sys.exit(f"The service rejected some requests:\n{report}")
    return 1000 / float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


def load_service(service: ExplorankServer, log: EventLog, model_file: dict) -> None:
    """Store the items, the two models, and the first ratings of real users for each of `RATING_COUNTS`."""
    catalogue = log.items
    items = [
        {"item_id": item_id, "features": dict(zip(catalogue.feature_names, row, strict=True))}
        | ({"category": category} if isinstance(category, str) else {})
        for item_id, row, category in zip(
            catalogue.ids, catalogue.features.tolist(), catalogue.labels["category"], strict=True
        )
    ]
    for start in range(0, len(items), 5000):
        service.http.put("/v1/items", json={"items": items[start : start + 5000]}).raise_for_status()
    service.http.put("/v1/models/default", json={"rating_range": [0, 10]}).raise_for_status()
    service.http.put("/v1/models/learned", json=model_file).raise_for_status()
    starts = log.history_starts[:-1][np.diff(log.history_starts) >= max(RATING_COUNTS)][:USER_COUNT]
    ratings = [
        {"user_id": f"{count}-{user}", "item_id": catalogue.ids[log.item[event]], "rating": log.rating[event]}
        for count in RATING_COUNTS
        for user, start in enumerate(starts)
        for event in range(start, start + count)
    ]
    service.http.post("/v1/ratings/batch", json={"ratings": ratings}).raise_for_status()


def measure_workload(
    url: str, directory: Path, item_ids: list[str], *, rating_count: int, candidate_count: int | None
) -> list[object]:
    rng = np.random.default_rng(0)
    bodies = [
        {"user_id": f"{rating_count}-{index % USER_COUNT}", "top_k": 10}
        | (
            {"candidates": rng.choice(item_ids, candidate_count, replace=False).tolist()}
            if candidate_count
            else {}
        )
        for index in range(4 * USER_COUNT)
    ]
    rounds = [
        [
            measure_milliseconds(url, directory, [body | {"model": name} for body in bodies])
            for name in ("gp-ucb", "learned")
        ]
        for _ in range(ROUND_COUNT)
    ]
    gp_ucb, learned = np.median(rounds, axis=0)
    return [
        rating_count,
        candidate_count or len(item_ids),
        f"{gp_ucb:.2f} ms",
        f"{learned:.2f} ms",
        f"{learned / gp_ucb:.2f}×",
    ]


def main() -> None:
    log = read_log(DATA_DIRECTORY / "movies")
    model_file = read_model_file(sys.argv[1]) if sys.argv[1:] else fit_model(log, "learned").model.to_file()
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(directory) as redis,
        ExplorankServer(directory, "--redis-url", redis.url, workers=1) as service,
    ):
        load_service(service, log, model_file)
        rows = (
            measure_workload(
                service.url,
                Path(directory),
                list(log.items.ids),
                rating_count=rating_count,
                candidate_count=candidate_count,
            )
            for candidate_count in CANDIDATE_COUNTS
            for rating_count in RATING_COUNTS
        )
        print_table(["ratings", "candidates", "gp-ucb", "learned", "ratio"], rows)


if __name__ == "__main__":
    if not shutil.which("wrk"):
        print("Skipped: wrk is not installed.")
    elif has_public_data("the rank times"):
        main()
