from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from explorank.evaluation.simulation.bandit import (
    REWARD_FUNCTIONS,
    BanditSettings,
    build_agent_factories,
    build_model_agent_factory,
    compute_margin_of_error,
    run_bandit,
    simulate_user,
    summarise_policies,
)

SETTINGS = BanditSettings(users=30, rounds=25, items=60, features=2)
MODEL_FILE = {
    "feature_scale": 1,
    "length_scale": 1,
    "prior_mean": 3,
    "prior_variance": 1,
    "noise_variance": 0.2,
}


def test_gp_ucb_selects_the_same_items_as_scikit_learn():
    user = simulate_user(SETTINGS, 0)
    select_item = build_model_agent_factory(SETTINGS, MODEL_FILE | {"beta": 2})(user.features, None)
    shown = np.array([0])
    for _ in range(15):
        oracle = GaussianProcessRegressor(RBF(1), alpha=0.2, optimizer=None)
        oracle.fit(user.features[shown], user.rewards[shown] - 3)
        mean, sd = oracle.predict(user.features, return_std=True)
        shown = np.append(shown, select_item(shown, user.rewards[shown]))
        assert shown[-1] == np.argmax(mean + 2 * sd)


@pytest.mark.parametrize(
    ("policy_name", "expected"),
    [("softmax", stats.logistic.cdf(1 / 0.5)), ("thompson", stats.norm.cdf(1 / (1 / 6 + 1) ** 0.5))],
)
def test_stochastic_policy_selects_with_the_expected_probability(policy_name, expected):
    """Of two unrelated items, one was rated 4.2: its mean is 4 against 3, and its variance 1/6 against 1."""
    create_agent = build_model_agent_factory(SETTINGS, MODEL_FILE | {"beta": 0, "tau": 0.5}, policy_name)
    select_item = create_agent(np.array([[0.0], [100.0]]), np.random.default_rng(0))
    selections = [select_item(np.array([0]), np.array([4.2])) for _ in range(2000)]
    assert 1 - np.mean(selections) == pytest.approx(expected, abs=0.025)


def test_regret_is_measured_against_the_best_item():
    result = run_bandit(SETTINGS, {"first": lambda features, rng: lambda shown, ratings: 0})["first"]
    rewards = simulate_user(SETTINGS, 7).rewards
    assert result.regret[7] == pytest.approx((max(rewards) - rewards[0]) * np.arange(1, 26))
    assert (set(result.reward[7]), set(result.distinct_item_count)) == ({rewards[0]}, {1})


def test_generalisation_and_exploration_reduce_regret_on_smooth_rewards():
    regret = summarise_policies(run_bandit(SETTINGS, build_agent_factories(SETTINGS))).set_index("policy")[
        "regret"
    ]
    assert regret["gp-ucb"] < regret["gp-mean"] < regret["random"]
    assert regret["gp-ucb"] < regret["bmt-ucb"] < regret["random"]


def test_result_is_independent_of_other_policies_and_users():
    settings = replace(SETTINGS, users=3)
    single_run = run_bandit(settings, {"thompson": build_agent_factories(settings)["thompson"]})["thompson"]
    joint_run = run_bandit(replace(settings, users=4), build_agent_factories(settings))["thompson"]
    assert (single_run.reward == joint_run.reward[:3]).all()


def test_margin_of_error_matches_the_students_t_interval():
    values = np.random.default_rng(0).normal(size=9)
    assert values.mean() + compute_margin_of_error(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval().high
    )


@given(
    st.builds(
        BanditSettings,
        taste=st.sampled_from(list(REWARD_FUNCTIONS)),
        users=st.just(2),
        rounds=st.integers(1, 6),
        items=st.integers(2, 9),
        features=st.sampled_from([1, 2, 384]),
        noise=st.sampled_from([0, 0.4, 1000]),
        seed=st.integers(0, 2**70),
    )
)
def test_cumulative_regret_is_non_decreasing(settings):
    for result in run_bandit(settings, build_agent_factories(settings)).values():
        assert (np.diff(result.regret, prepend=0) >= 0).all()
