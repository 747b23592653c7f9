import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

from explorank.evaluation.decisions import estimate_value
from explorank.evaluation.decisions.estimates import LoggedDraws, estimate_policy_value
from explorank.models.errors import InputError
from explorank.service.engine import registry
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import put_items
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.transfer.export import export_store
from tests.traffic import open_service, record_rating, run_command

QUALITY = np.linspace(2, 4, 6)
LOGGING = softmax(-QUALITY / 4)
TARGET = softmax(QUALITY)


def simulate_draws(seed, user_count=150, rating_probabilities=1.0, expired_fraction=0.0):
    """Users differ in rating offset and in activity. `rating_probabilities` is P(rated) of each item."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(user_count), rng.geometric(0.15, user_count))
    item = rng.choice(6, len(user), p=LOGGING)
    rating = QUALITY[item] + rng.normal(0, 0.7, user_count)[user] + rng.normal(0, 0.5, len(user))
    rating[rng.random(len(user)) > np.broadcast_to(rating_probabilities, 6)[item]] = np.nan
    prediction = QUALITY[::-1] ** 2  # wrong in shape and in sign
    recent = rng.random(len(user)) >= expired_fraction
    kept = recent | ~np.isnan(rating)
    columns = (
        (TARGET / LOGGING)[item],
        rating,
        prediction[item, None],
        np.full((len(user), 1), TARGET @ prediction),
        recent,
    )
    return LoggedDraws(pd.factorize(user[kept])[0], *(column[kept] for column in columns))


@pytest.mark.parametrize(
    ("rating_probabilities", "expired_fraction"),
    [(np.ones(6), 0), (np.linspace(0.9, 0.3, 6), 0), (np.linspace(0.9, 0.3, 6), 0.6)],
)
def test_intervals_cover_the_true_value_over_200_logs(rating_probabilities, expired_fraction):
    truth, logged_mean = (
        np.average(QUALITY, weights=probabilities * rating_probabilities)
        for probabilities in (TARGET, LOGGING)
    )
    results = [
        estimate_policy_value(
            simulate_draws(seed, rating_probabilities=rating_probabilities, expired_fraction=expired_fraction)
        )
        for seed in range(200)
    ]
    for name in ("snips", "doubly_robust"):
        for part, true in (("interval", truth), ("gain_interval", truth - logged_mean)):
            low, high = np.array([getattr(result.estimates[name], part) for result in results]).T
            assert 0.9 <= np.mean((low <= true) & (true <= high)) <= 0.99


def test_estimates_match_the_textbook_formulas():
    draws = simulate_draws(0)
    estimates = estimate_policy_value(draws).estimates
    line = np.poly1d(np.polyfit(draws.shown_predictions[:, 0], draws.ratings, 1))
    robust = line(draws.expected_predictions[:, 0]) + draws.weights * (
        draws.ratings - line(draws.shown_predictions[:, 0])
    )
    assert estimates["snips"].value == pytest.approx(np.average(draws.ratings, weights=draws.weights))
    assert estimates["doubly_robust"].value == pytest.approx(robust.mean())


def test_interval_is_students_t_with_equal_weights_and_one_decision_per_user():
    draws = simulate_draws(0)
    count = len(draws.user_index)
    result = estimate_policy_value(replace(draws, user_index=np.arange(count), weights=np.ones(count)))
    assert result.effective_sample_size == count
    assert result.estimates["snips"].interval == pytest.approx(
        tuple(stats.ttest_1samp(draws.ratings, 0).confidence_interval())
    )


@given(st.floats(0.01, 100), st.floats(-100, 100))
def test_estimates_are_equivariant_to_the_rating_scale(factor, shift):
    draws = simulate_draws(1, rating_probabilities=0.7)
    scaled = estimate_policy_value(replace(draws, ratings=draws.ratings * factor + shift)).estimates
    assert len(scaled) == 3
    for name, unscaled in estimate_policy_value(draws).estimates.items():
        assert scaled[name].interval == pytest.approx(np.array(unscaled.interval) * factor + shift)


@pytest.mark.parametrize("large_weight", [1e3, 1e44])
def test_few_large_weights_give_no_estimate(large_weight):
    draws = simulate_draws(0)
    draws.weights[:3] = large_weight
    result = estimate_policy_value(draws)
    assert not result.estimates
    assert 3 <= result.effective_sample_size < 6
    assert f"effective sample size is {result.effective_sample_size:.1f}" in result.refusal


def test_few_users_give_no_estimate():
    draws = simulate_draws(0)
    assert (
        "about 5 users"
        in estimate_policy_value(replace(draws, user_index=np.arange(len(draws.user_index)) % 5)).refusal
    )


TARGET_MODEL = {
    "learner": "bmt",
    "prior_mean": 3.0,
    "prior_variance": 1.0,
    "noise_variance": 1.0,
    "beta": 2.0,
    "tau": 2.0,
}


@pytest.fixture(scope="module")
def logged_export(tmp_path_factory):
    """Return an export, and a row for each single draw with the service's output under the model `target`."""
    directory = tmp_path_factory.mktemp("logged")
    rng = np.random.default_rng(0)
    rows = []
    with open_service(
        directory / "store", model={"prior_mean": 3.0, "tau": 3.0, "item_means": {"9": -200.0}}
    ) as service:
        put_items(service, [ItemInput(str(n), {"x": float(n)}) for n in (0, 1, 2, 9)])
        registry.store_model(
            service.get_shared_state(), "target", TARGET_MODEL | {"item_means": {"9": -200.0}}
        )
        for index in range(400):
            user_id = f"u{index % 100}"
            target_options = rank_candidates(service, RankRequest(user_id, model="target")).options
            response = rank_candidates(
                service, RankRequest(user_id, top_k=1, policy="softmax", seed=index, log=True)
            )
            (shown,) = response.options
            rating = float(rng.integers(1, 4) + int(shown.item_id)) if rng.random() < 0.8 else None
            if rating or index % 2:
                record_rating(
                    service, user_id, shown.item_id, rating, decision_id=int(response.decision_id, 16)
                )
            probabilities = {option.item_id: option.probability for option in target_options}
            best = shown.item_id == target_options[0].item_id
            rows.append((shown.propensity, rating, probabilities[shown.item_id], best, datetime.now(UTC)))
        rank_candidates(service, RankRequest("u0", top_k=1, log=True))
        rank_candidates(service, RankRequest("u0", top_k=2, policy="softmax", log=True))
        export_store(service, directory / "out")
    return directory / "out", pd.DataFrame(rows, columns=["propensity", "rating", "softmax", "ucb", "after"])


@pytest.mark.parametrize("policy", ["softmax", "ucb"])
@pytest.mark.parametrize("unrated", [None, 0.0])
def test_weights_match_the_served_probabilities(logged_export, policy, unrated):
    directory, rows = logged_export
    rows = rows.dropna() if unrated is None else rows.fillna(unrated)
    weight = rows[policy] / rows["propensity"]
    result = estimate_value(directory, "target", policy=policy, unrated=unrated)
    assert (result.decisions, result.rated, result.left_out) == (400, len(rows), {"not_a_single_draw": 2})
    assert result.effective_sample_size == pytest.approx(weight.sum() ** 2 / (weight**2).sum())
    assert result.estimates["snips"].value == pytest.approx(np.average(rows["rating"], weights=weight))
    assert result.estimates["logged"].value == pytest.approx(rows["rating"].mean())


def test_unsupported_target_model_gives_no_estimate(logged_export, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(TARGET_MODEL))
    output = run_command("offpolicy", logged_export[0], "--model", tmp_path / "model.json", exit_code=1)
    assert "items that the logging policy almost never shows" in output
    assert "Effective sample size" in output
    assert "mean rating" not in output


def test_zero_propensity_is_excluded(logged_export, tmp_path):
    part = shutil.copytree(logged_export[0], tmp_path / "copy") / "store/decisions/000000.parquet"
    decisions = pd.read_parquet(part)
    decisions["propensities"] = [[0.0], *decisions["propensities"][1:]]
    decisions.to_parquet(part)
    result = estimate_value(tmp_path / "copy", "target")
    assert result.left_out["zero_propensity"] == 1
    assert len(result.estimates) == 3
    assert np.isfinite([estimate.interval for estimate in result.estimates.values()]).all()


def test_unrated_decisions_count_only_after_the_expiry_cutoff(logged_export, tmp_path):
    manifest = shutil.copytree(logged_export[0], tmp_path / "copy") / "export.json"
    halfway = {"uncited_since": logged_export[1]["after"][199].isoformat()}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | halfway))
    assert estimate_value(manifest.parent, "target", unrated=0).left_out["unrated_expired"] == 200
    assert estimate_value(manifest.parent, "target").decisions == 400


def test_fitted_model_has_an_in_sample_note_unless_since_is_set(logged_export):
    directory, rows = logged_export
    model = TARGET_MODEL | {"item_means": {"9": -200.0}, "fitted": True}
    assert "in sample" in estimate_value(directory, model).notes[-1]
    later = estimate_value(directory, model, since=rows["after"][99])
    assert (later.decisions, len(later.notes)) == (300, 1)
    assert "softmax" in estimate_value(directory, model, since=datetime(2200, 1, 1)).refusal


def test_offpolicy_command_prints_estimates_and_errors_list_models(logged_export):
    output = run_command("offpolicy", logged_export[0], "--model", "target")
    assert f"{estimate_value(logged_export[0], 'target').estimates['doubly_robust'].value:.3f}" in output
    with pytest.raises(
        InputError, match="models are auto, bmt-mean, bmt-ucb, default, gp-mean, gp-ucb, target"
    ):
        estimate_value(logged_export[0], "unknown")
    with pytest.raises(InputError, match="feature 'y'"):
        estimate_value(logged_export[0], {"features": ["y"], "feature_scale": 1})
