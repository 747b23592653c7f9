"""Each analysis detects its planted effect, and detects none in the same city without it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.report import MANY_MARKETS, PLANTED_CASES, simulate_study
from explorank.evaluation import CitySettings, analysis, read_log, simulate_city
from explorank.evaluation.analysis.learning import PAST_CHOICES
from explorank.evaluation.analysis.prediction_errors import RPE
from explorank.models.errors import InputError


@pytest.mark.parametrize("case", PLANTED_CASES, ids=lambda case: case.code)
def test_analysis_detects_only_a_planted_effect(case):
    planted = case.estimate_effect(True)
    assert np.sign(planted.value) == case.sign
    assert planted.p < 0.005
    assert case.estimate_effect(False).p > 0.005


def test_dropout_raises_the_pooled_trend_but_not_the_within_user_slope():
    log = simulate_study(users=3000).log
    earlier_low_ratings = pd.Series(log.rating <= 3).groupby(log.user).cumsum().to_numpy() - (log.rating <= 3)
    retained = log.select_events(np.flatnonzero(earlier_low_ratings == 0))
    result = analysis.learning_or_dropout(analysis.Study(retained))
    baseline = analysis.learning_or_dropout(analysis.Study(log))
    assert result.dropout.low > 0.5
    assert result.everybody.r.low > 0
    assert result.model[PAST_CHOICES].low < 0
    assert baseline.dropout.p > 0.005


def test_rpe_is_the_best_predictor_when_planted():
    assert analysis.reordering(simulate_study(["loyal-to-surprises"])).best == RPE


def test_change_point_control_removes_the_decline_of_exploration():
    result = analysis.change_points(simulate_study()).bad
    assert result.change.p < 1e-4
    assert result.control.excess.p > 0.05


def test_entropy_slope_is_absent_only_for_random_agents():
    random = analysis.synthetic_check(analysis.AgentSettings(tau=1e6))
    assert all(agent.model[RPE].p > 0.01 for agent in random.agents.values())
    assert analysis.synthetic_check().agents["mean-greedy"].model[RPE].high < 0


def test_data_driven_bandits_reflect_user_preferences():
    baseline, strong = (
        analysis.data_driven_check(simulate_study(["strong-tastes"] * count, users=200)) for count in (0, 1)
    )
    assert strong.reward_spread > baseline.reward_spread + 0.05
    assert strong.agents["UCB"].model[RPE].high < 0


def test_clusters_follow_features_unless_distances_are_judged():
    study = simulate_study(families=3, cuisines=6, items=300, users=300)
    families = [{"Pizza", "Indian"}, {"Burgers", "Thai"}, {"Sushi", "Chinese"}]
    assert sorted(map(set, analysis.category_clusters(study).clusters), key=min) == sorted(families, key=min)
    names = list(study.table.categories)
    asian = {"Sushi", "Indian", "Thai", "Chinese"}
    pairs = [(a, b, 1 + 5 * ((a in asian) != (b in asian))) for a in names for b in names if a < b]
    judged = analysis.read_distances(pd.DataFrame(pairs, columns=["item_a", "item_b", "judged"]))
    result = analysis.category_clusters(replace(study, distances=judged))
    assert (result.source, len(result.clusters)) == ("judged distances", 2)
    assert asian in map(set, result.clusters)


def test_causal_direction_from_market_quality_to_exploration():
    result = analysis.causal_direction(simulate_study(["inviting-markets"], **MANY_MARKETS))
    assert result.links["environment"].favours == "forward"


def test_rating_drift_is_distinguished_from_better_choices():
    assert analysis.learning_or_fondness(simulate_study(["upmarket"])).r.low > 0.1
    assert analysis.learning_or_fondness(simulate_study(["practice"])).r.p > 0.005


def test_hopkins_is_half_for_uniform_points_and_high_for_clusters():
    rng = np.random.default_rng(0)
    uniform = rng.random((600, 2))

    def compute_hopkins(points):
        items = pd.DataFrame(points, columns=["x", "y"]).assign(item_id=[f"i{n}" for n in range(600)])
        log = read_log(pd.DataFrame({"user_id": "u", "item_id": ["i0", "i1"]}), items)
        return analysis.clustering_tendency(analysis.Study(log)).hopkins

    assert compute_hopkins(uniform) == pytest.approx(0.5, abs=0.03)
    assert compute_hopkins(uniform.round() + uniform / 20) > 0.9


def test_per_user_intervals_cover_the_true_parameter():
    simulated = simulate_city(CitySettings(users=60, orders=25, markets=1, items=30))
    intervals = analysis.fit_stability(analysis.Study(simulated.log())).parameters["tau"].people
    assert np.mean([low <= simulated.model.tau <= high for _, low, high in intervals]) > 0.75


def test_unknown_planted_effect_is_rejected():
    with pytest.raises(InputError, match=r"no effect 'luck'.*habit"):
        simulate_city(CitySettings(plant={"luck": 1}))
