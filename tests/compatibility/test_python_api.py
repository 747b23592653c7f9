"""A program that follows the released documentation still runs: its examples, and every name in it."""

import doctest
import inspect
import json
import shutil
from dataclasses import is_dataclass
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

from explorank import evaluation, models
from explorank.evaluation import analysis
from explorank.evaluation.cluster import read_log_on
from explorank.evaluation.decisions import estimate_value, replay_decisions
from explorank.evaluation.fitting.training import Forecast, Scorer, Training
from explorank.evaluation.learned.encoding import Encoding
from explorank.models.learned import Chooser
from explorank.service import client as client_package
from tests.compatibility import snapshots
from tests.servers import ExplorankServer

FORMAT_1 = Path(__file__).parent / "format_1"
STUDY_ANALYSES = """
    model_comparison distributions exploration_drivers directed_exploration directed_robustness
    learning_or_dropout learning_across_and_within after_the_first_try reordering features_over_time
    change_points sampling_entropy data_driven_check category_clusters environment predictability
    causal_direction perceived_distances clustering_tendency learning_or_fondness explore_distance enjoyment
    parameters_on_traits significant_traits censored_regression fit_stability scale_reliability
"""


def run_example(directory, page):
    """Execute the Python blocks of one page, and return their variables."""
    path = directory / "examples" / f"{page}.txt"
    variables = {}
    exec(compile(path.read_text("utf-8"), path, "exec"), variables)
    return variables


def assert_accepts_keywords(function, keywords):
    inspect.signature(function).bind_partial(**dict.fromkeys(keywords.split()))


@pytest.fixture
def log_directory(frozen_directory, tmp_path, monkeypatch):
    """A working directory with the frozen log, at both paths that the examples read."""
    shutil.copytree(frozen_directory / "log", tmp_path, dirs_exist_ok=True)
    shutil.copytree(frozen_directory / "log", tmp_path / "city")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ExplorankServer(tmp_path_factory.mktemp("server"), workers=1) as running_server:
        yield running_server


def test_models_examples(frozen_directory):
    path = frozen_directory / "examples" / "models.txt"
    result = doctest.testfile(str(path), module_relative=False, encoding="utf-8")
    assert (result.failed, result.attempted > 10) == (0, True)


def test_evaluation_example(frozen_directory, log_directory):
    variables = run_example(frozen_directory, "evaluation")
    assert variables["model"].to_file()["fitted"]
    assert len(variables["log"].row) == len(variables["log_p"]) == len(variables["events"])
    assert isinstance(variables["people"], pd.DataFrame)


def test_report_example(frozen_directory, log_directory):
    variables = run_example(frozen_directory, "report")
    result = analysis.exploration_drivers(variables["study"])
    price = result.model["price"]
    assert is_dataclass(result)
    assert price.low < price.value < price.high
    assert min(price.se, price.p) > 0
    assert "<html" in variables["page"]


def test_simulation_example(frozen_directory):
    city = run_example(frozen_directory, "simulation")["city"]
    assert {type(city.events), type(city.items), type(city.users)} == {pd.DataFrame}


def test_client_example(frozen_directory, server):
    """The page's second block uses the client after its `with` block, so it runs here with an open one."""
    first_block, keyword, second_block = (
        (frozen_directory / "examples" / "client.txt").read_text("utf-8").partition("try:")
    )
    variables = {}
    exec(first_block.replace("http://127.0.0.1:8000", server.url), variables)
    with client_package.Client(server.url) as client:
        exec(keyword + second_block, variables | {"client": client})
        assert [event.rating for event in client.get_user("u1").ratings] == [5, 4, 5]


def test_client_methods_and_keywords(server):
    options = {"key": None, "timeout": 30, "bulk_timeout": 30, "retries": 0, "verify": True, "proxy": None}
    with client_package.Client(server.url, **options) as client:
        client.put_items([client_package.Item("a", {"price": 1, "minutes": 2}, market="m")])
        assert client.get_item("a") in list(client.items())
        assert client.markets() == ["m"]
        receipt = client.rate(user_id="u2", item_id="a", rating=5, event_id="e", timestamp=1, explain=True)
        assert receipt.prediction_error == pytest.approx(5 - receipt.before.mean)
        assert client.correct_rating("u2", "e", 4).version == 2
        ranking = client.rank(
            user_id="u2", candidates=["a"], market="m", exclude=[], exclude_tried=False, top_k=1,
            model="default", explain=True, policy="softmax", seed=1, order_by="score", log=True,
        )  # fmt: skip
        assert (ranking.explore_probability, ranking.options[0].propensity) == (0, 1)
        assert ranking.options[0].explanation.ratings[0].event_id == "e"

        ratings = [client_package.Rating("u2", "a", 3), client_package.Rating("u2", "a", 99)]
        with pytest.raises(client_package.RefusedError) as partial_failure:
            client.rate_many(ratings)
        assert partial_failure.value.outcomes[1].field.endswith("rating")
        with pytest.raises(client_package.ConflictError):
            client.rate("u2", "a", 1, event_id="e")

        client.put_model("other", {"beta": 2})
        client.put_model("other", {"beta": 3})
        client.roll_back("other")
        assert (client.get_model("other")["beta"], len(client.model_versions("other"))) == (2, 3)
        assert "other" in [model.name for model in client.models()]
        client.put_split({"other": 1})
        assert client.get_split() == {"other": 1}
        client.put_split({})
        client.delete_model("other")

        assert "u2" in client.some_users()
        client.delete_rating("u2", "e")
        client.erase_user("u2")
        client.delete_item("a")
        with pytest.raises(client_package.NotFoundError):
            client.get_user("u2")
        assert client.health().status == client.ready().status == "ok"
        assert "explorank_rankings_total" in client.metrics()


@pytest.mark.parametrize(
    ("name", "base_name"),
    [
        ("InputError", "ExplorankError"),
        ("NotFoundError", "InputError"),
        ("ConflictError", "InputError"),
        ("RefusedError", "InputError"),
        ("UnauthorizedError", "ExplorankError"),
        ("ForbiddenError", "ExplorankError"),
        ("UnavailableError", "ExplorankError"),
        ("UnconfirmedError", "UnavailableError"),
    ],
)
def test_client_error_hierarchy(name, base_name):
    assert issubclass(getattr(client_package, name), getattr(client_package, base_name))


def test_unconfirmed_error_holds_the_ratings():
    def refuse_connection(request):
        raise httpx.ConnectError("connection refused")

    client = client_package.Client(
        "http://127.0.0.1", retries=0, transport=httpx.MockTransport(refuse_connection)
    )
    with client, pytest.raises(client_package.UnconfirmedError) as failure:
        client.rate("u1", "a", 5)
    assert [rating.item_id for rating in failure.value.ratings] == ["a"]


def test_model_files_open_from_python():
    model_file = models.read_model_file(FORMAT_1 / "models" / "gp.json")
    model = models.complete(model_file, model_file["features"], [[1, 4, 10, 0]])
    assert model.to_file() == json.loads((FORMAT_1 / "models" / "gp.json").read_text())
    learned_file = models.read_model_file(FORMAT_1 / "models" / "learned.json")
    Chooser(models.complete(learned_file, learned_file["features"], [[1, 4, 10, 0]]))


def test_evaluation_keywords():
    events = pd.read_csv(FORMAT_1 / "log" / "events.csv").rename(columns={"user_id": "customer"})
    log = evaluation.read_log(
        events.assign(arm=events.index % 2),
        FORMAT_1 / "log" / "items.csv",
        columns={"user_id": "customer"},
        spelling=evaluation.Spelling(decimal=".", dates="day-first"),
        keep=["arm"],
        encoding=Encoding(text_model=None, categorical=["category"]),
    )
    result = evaluation.evaluate(log, ["bmt-mean"], by="arm", folds=2, workers=evaluation.Workers(jobs=2))
    low, high = result["bmt-mean"].interval
    assert low < high
    assert Encoding(None, ["category"]) == Encoding(text_model=None, categorical=["category"])
    assert_accepts_keywords(evaluation.read_log, "events items users features")
    assert_accepts_keywords(evaluation.evaluate, "preset alternatives fit folds shrink by trials seed")
    assert_accepts_keywords(evaluation.fit_model, "model alternatives seed workers")
    assert_accepts_keywords(evaluation.fit_users, "model preset alternatives shrink seed workers")
    inspect.signature(read_log_on).bind("address", "events", "items")


def test_custom_model_is_a_function_from_training_to_scorer():
    def fit_uniform(training):
        assert isinstance(training, Training)
        return Scorer(lambda batch: Forecast(np.zeros((1, 1, 1))))

    result = evaluation.evaluate(evaluation.read_log(FORMAT_1 / "log"), [fit_uniform], folds=2)
    assert result.models[0].pseudo_r2 == pytest.approx(0)


def test_simulation_keywords():
    settings = evaluation.CitySettings(
        users=5, orders=2, markets=1, items=4, cuisines=3, families=3, days=7, change_every=0, choice_set=2,
        unrated=0, seed=1, model={}, plant={"habit": 1}, rating_effect=lambda moment: -10.0 + moment.tried,
    )  # fmt: skip
    assert set(evaluation.simulate_city(settings).events["rating"]) == {1}
    assert evaluation.recover(evaluation.read_items(FORMAT_1 / "log" / "items.csv"), people=3, choices=4)


def test_decision_functions():
    expected = snapshots.load_results(FORMAT_1, "export")
    assert len(replay_decisions(folder=FORMAT_1 / "export").table) == expected["replay"]["decisions"]
    result = estimate_value(folder=FORMAT_1 / "export", model="explore")
    assert result.effective_sample_size == pytest.approx(expected["offpolicy"]["effective_sample_size"])


def test_analysis_functions():
    for name in STUDY_ANALYSES.split():
        inspect.signature(getattr(analysis, name)).bind("study")
    inspect.signature(analysis.synthetic_check).bind()
    assert issubclass(analysis.NotConverged, Exception)
    with pytest.raises(analysis.Unsupported):
        analysis.scale_reliability(analysis.Study(evaluation.read_log(FORMAT_1 / "log")))
