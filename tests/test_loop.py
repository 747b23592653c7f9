"""Serve, log, export, refit, estimate off-policy and deploy, on a real server."""

import json

import numpy as np
import pandas as pd
import pytest

from explorank.evaluation.decisions import replay_decisions
from tests.reference import textbook
from tests.servers import ExplorankServer
from tests.traffic import run_command

PRIORS = {"prior_mean": 3.0, "prior_variance": 1.0, "noise_variance": 0.25}
TRUE_PARAMETERS = {"length_scale": 0.8, "beta": 1.0, "tau": 0.25}
INITIAL_MODEL = {
    "features": ["x", "y"],
    "feature_scale": [1, 1],
    **PRIORS,
    "length_scale": 3,
    "beta": 0,
    "tau": 2,
}
USER_COUNT = 100
ITEM_COUNT = 40
ROUND_COUNT = 12


class UserSimulator:
    """Users who choose from each slate by the textbook GP-UCB, and sometimes rate one round late."""

    def __init__(self, http):
        self.http = http
        self.rng = np.random.default_rng(0)
        self.features = self.rng.uniform(-2, 2, (ITEM_COUNT, 2))
        self.preferences = self.rng.normal(size=(USER_COUNT, 2))
        self.histories = [[] for _ in range(USER_COUNT)]  # (features, rating)
        self.pending_ratings = []
        self.served_probabilities = {}
        self.perturb_items(range(ITEM_COUNT))

    def send_request(self, method, path, **body):
        return self.http.request(method, path, json=body).raise_for_status().json()

    def perturb_items(self, items):
        self.features[items] += self.rng.normal(0, 0.5, (len(items), 2))
        snapshots = [
            {"item_id": str(item), "features": dict(zip("xy", self.features[item], strict=True))}
            for item in items
        ]
        self.send_request("PUT", "/v1/items", items=snapshots)

    def run_round(self, **rank_fields):
        pending_ratings = self.pending_ratings
        self.pending_ratings = []
        for user in range(USER_COUNT):
            self.choose_item(
                user,
                {"user_id": str(user), "log": True, "seed": len(self.served_probabilities), **rank_fields},
            )
        for user, snapshot, body in pending_ratings:
            self.send_request("POST", "/v1/ratings", **body)
            self.histories[user].append((snapshot, body["rating"]))

    def choose_item(self, user, rank_fields):
        response = self.send_request("POST", "/v1/rank", **rank_fields)
        self.served_probabilities[str(user), response["decision_id"]] = [
            option["probability"] for option in response["options"]
        ]
        shown = [int(option["item_id"]) for option in response["options"]]
        snapshots, ratings = ([entry[part] for entry in self.histories[user]] for part in (0, 1))
        moments = textbook.predict_gp(
            snapshots, ratings, self.features[shown], length_scale=TRUE_PARAMETERS["length_scale"], **PRIORS
        )
        item = self.rng.choice(
            shown,
            p=np.exp(
                textbook.compute_log_probabilities(
                    *moments, beta=TRUE_PARAMETERS["beta"], tau=TRUE_PARAMETERS["tau"]
                )
            ),
        )
        snapshot = self.features[item].copy()
        rating = 3 + 1.5 * np.sin(self.preferences[user] @ snapshot) + self.rng.normal(0, 0.5)
        body = {
            "user_id": str(user),
            "item_id": str(item),
            "event_id": response["decision_id"],
            "rating": rating,
        }
        if late := self.rng.random() < 0.2:
            self.pending_ratings.append((user, snapshot, body))
        else:
            self.histories[user].append((snapshot, rating))
        cited = {"decision_id": response["decision_id"], "rating": None if late else rating}
        self.send_request("POST", "/v1/ratings", **body | cited)


def get_pseudo_r2(server, model):
    start = f'explorank_pseudo_r2{{model="{model}"}} '
    (line,) = (line for line in server.http.get("/metrics").text.splitlines() if line.startswith(start))
    return float(line.removeprefix(start))


def test_refitted_model_recovers_parameters_and_decisions_replay(tmp_path, redis_url):
    store = ("--redis-url", redis_url, "--store-timeout", 10)
    (tmp_path / "initial.json").write_text(json.dumps(INITIAL_MODEL))
    with ExplorankServer(tmp_path, *store, "--model", tmp_path / "initial.json") as server:
        simulator = UserSimulator(server.http)
        for round_index in range(ROUND_COUNT):
            simulator.run_round(policy="softmax", top_k=10)
            simulator.perturb_items(simulator.rng.choice(ITEM_COUNT, 5, replace=False))
            if round_index == ROUND_COUNT // 2:
                simulator.send_request("PUT", "/v1/models/default", **INITIAL_MODEL | {"beta": 0.2})

        first = tmp_path / "first"
        fitted = tmp_path / "fitted.json"
        run_command("export", "-o", first, *store)
        # These users see only the slate, so their parameters are identified against it.
        run_command(
            "fit", first, "--model", first / "models/default.json", "--alternatives=logged", "-o", fitted
        )
        model = json.loads(fitted.read_text())
        assert {name: model[name] for name in TRUE_PARAMETERS} == pytest.approx(TRUE_PARAMETERS, rel=0.15)

        simulator.send_request("PUT", "/v1/models/fitted", **model)
        simulator.send_request("PUT", "/v1/split", weights={"default": 1, "fitted": 1})
        simulator.run_round(policy="thompson", top_k=10)
        assert get_pseudo_r2(server, "fitted") > get_pseudo_r2(server, "default") + 0.03
        simulator.send_request("PUT", "/v1/split", weights={})
        simulator.send_request("PUT", "/v1/models/default", **model)
        simulator.run_round(top_k=3)
        assert simulator.send_request("POST", "/v1/models/default/rollback")["beta"] == 0.2
        for _ in range(3):
            simulator.run_round(policy="softmax", top_k=1)

        corrected = [decision_id for user_id, decision_id in simulator.served_probabilities if user_id == "0"]
        simulator.send_request("PATCH", "/v1/ratings", user_id="0", event_id=corrected[-4], rating=1)
        server.http.delete("/v1/users/1").raise_for_status()
        run_command("export", "-o", tmp_path / "second", *store)

    table = replay_decisions(tmp_path / "second").table.set_index(["user_id", "decision_id"])
    assert set(table.index) == {key for key in simulator.served_probabilities if key[0] != "1"}
    not_replayed = set(table.index[table["error"].isna()])
    assert (
        {("0", entry) for entry in corrected[-2:]}
        <= not_replayed
        <= {("0", entry) for entry in corrected[-3:]}
    )
    for key, replayed in table["replayed"].drop(not_replayed).items():
        assert replayed == pytest.approx(simulator.served_probabilities[key], abs=1e-4)
    assert table.groupby(["model", "model_version"]).ngroups >= 5

    result = json.loads(run_command("offpolicy", tmp_path / "second", "--model", "default", "--json"))
    assert result["decisions"] == 3 * (USER_COUNT - 1) - len(not_replayed)
    assert result["estimates"]["snips"]["gain"] == pytest.approx(0, abs=1e-4)


def test_the_hit_rate_holds_over_three_rounds_of_retraining(tmp_path):
    """Popularity explains which items users find, but not which of ten shown items they pick."""
    rng = np.random.default_rng(0)
    item_count = 80
    weights = rng.permutation(np.arange(1, item_count + 1) ** -1.0)
    probabilities = weights / weights.sum()
    model_path = tmp_path / "model.json"
    with ExplorankServer(tmp_path, "--data-dir", tmp_path / "store", workers=1) as server:

        def send_request(method, path, **body):
            return server.http.request(method, path, json=body).raise_for_status().json()

        def serve_choice(user_id):
            """Return the probability that the slate has the item that the user would choose without it."""
            response = send_request("POST", "/v1/rank", user_id=user_id, top_k=10, log=True)
            shown = [int(option["item_id"]) for option in response["options"]]
            is_from_slate = rng.random() < 0.3
            item = rng.choice(shown) if is_from_slate else rng.choice(item_count, p=probabilities)
            cited = {"decision_id": response["decision_id"]} if is_from_slate else {}
            rating = int(rng.integers(1, 6))
            send_request("POST", "/v1/ratings", user_id=user_id, item_id=str(item), rating=rating, **cited)
            return probabilities[shown].sum()

        items = [{"item_id": str(item), "features": {"x": rng.normal()}} for item in range(item_count)]
        send_request("PUT", "/v1/items", items=items)
        history = {
            "user_id": np.arange(400) % 100,
            "item_id": rng.choice(item_count, 400, p=probabilities),
            "rating": rng.integers(1, 6, 400),
            "timestamp": pd.date_range("2025-01-01", periods=400, freq="h"),
        }
        pd.DataFrame(history).to_csv(tmp_path / "history.csv", index=False)
        run_command("import", tmp_path / "history.csv", "--data-dir", tmp_path / "store")
        hit_rates = []
        for round_index in range(4):  # the first fit precedes any decision
            export = tmp_path / f"export{round_index}"
            run_command("export", "-o", export, "--data-dir", tmp_path / "store")
            run_command("fit", export, "-o", model_path)
            send_request("PUT", "/v1/models/default", **json.loads(model_path.read_text()))
            hit_rates.append(np.mean([serve_choice(str(user)) for user in range(100)]))
    best_hit_rate = np.sort(probabilities)[-10:].sum()
    assert hit_rates[0] > 0.8 * best_hit_rate
    assert min(hit_rates[1:]) > 0.93 * hit_rates[0]
