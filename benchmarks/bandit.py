"""Regret against Vowpal Wabbit and MABWiser: `python -m benchmarks.bandit [TASTE]...`.

Each library gets the same search, for each taste anew, on other users than those it is scored on. All are
told the mean rating, and start from nothing with each user.
"""

import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
from sklearn.model_selection import ParameterSampler
from sklearn.preprocessing import PolynomialFeatures
from threadpoolctl import threadpool_limits

from explorank.evaluation.simulation.bandit import (
    MEAN_REWARD,
    REWARD_FUNCTIONS,
    BanditSettings,
    build_agent_factories,
    build_model_agent_factory,
    compute_margin_of_error,
    run_bandit,
)

TEST_SETTINGS = BanditSettings(users=200, seed=0)
# Successive halving: (parameter sets that remain, new users on which each is run).
HALVING_STAGES = [(96, 6), (24, 18), (6, 60)]


def build_gp_ucb_factory(settings, beta, length_scale, noise_variance):
    file = {
        "beta": beta,
        "length_scale": length_scale,
        "prior_variance": 0.3,
        "noise_variance": noise_variance,
    }
    return build_model_agent_factory(settings, file)


def build_lin_ucb_factory(settings, alpha, l2_lambda, terms):
    """One arm whose context is the item, so that what is learned of one item carries over to the others."""
    from mabwiser.mab import MAB, LearningPolicy

    def create_agent(features, rng):
        contexts = np.c_[np.ones(len(features)), build_design_matrix(features, terms)]
        bandit = MAB([0], LearningPolicy.LinUCB(alpha, l2_lambda))
        bandit.fit([0], [0.0], 0 * contexts[:1])  # it predicts nothing until it is fitted

        def select_item(shown, ratings):
            if len(shown):
                bandit.partial_fit([0], ratings[-1:] - MEAN_REWARD, contexts[shown[-1:]])
            return int(np.argmax([bounds[0] for bounds in bandit.predict_expectations(contexts)]))

        return select_item

    return create_agent


def build_vowpal_wabbit_factory(settings, explore, update, terms, importance_weighted):
    """Unless `weighted`, it is told that each item was certain to be shown, which lowers its variance."""
    from vowpalwabbit import Workspace

    def create_agent(features, rng):
        learner = Workspace(f"--cb_explore_adf --quiet -b 12 {explore} {update}")
        lines = format_actions(build_design_matrix(features, terms))
        actions, propensity = learner.parse(lines), 1.0

        def select_item(shown, ratings):
            nonlocal propensity
            if len(shown):
                item = shown[-1]
                labelled = f"0:{MEAN_REWARD - ratings[-1]}:{propensity} {lines[item]}"
                learner.learn([*lines[:item], labelled, *lines[item + 1 :]])
            probabilities = np.array(learner.predict(actions))
            item = int(rng.choice(len(probabilities), p=probabilities / probabilities.sum()))
            propensity = probabilities[item] if importance_weighted else 1.0
            if len(shown) == settings.rounds - 1:
                learner.finish_example(actions)  # or their memory is never freed
                learner.finish()
            return item

        return select_item

    return create_agent


def format_actions(features):
    """Items in Vowpal Wabbit's text format."""
    return [
        "|a " + " ".join(f"{index}:{x:.6g}" for index, x in enumerate(row) if x) for row in features.tolist()
    ]


def build_design_matrix(features, terms):
    """What a linear learner may use: the features, their products, and a column for each item."""
    products = PolynomialFeatures(2, include_bias=False).fit_transform(features)[:, features.shape[1] :]
    parts = {"linear": features, "products": products / 2, "ids": 2 * np.eye(len(features))}
    return np.hstack([parts[name] for name in terms.split("+")])


TERMS = ["linear", "linear+products", "linear+ids", "linear+products+ids", "ids"]
# The best of a wider search on other users, in which ε-greedy, bagging, cover, RegCB and RND did no better.
UPDATES = ["-l 10", "--adaptive -l 0.4", "--adaptive -l 1.5", "--sgd -l 5"]
BASELINES = {
    "GP-UCB, tuned": (
        build_gp_ucb_factory,
        {
            "beta": [0.5, 1, 1.5, 2, 2.5, 3],
            "length_scale": [0.2, 0.7, 1.4, 2.5, 4, 7],
            "noise_variance": [0.03, 0.1, 0.3],
        },
    ),
    "MABWiser LinUCB, tuned": (
        build_lin_ucb_factory,
        {"alpha": [0.1, 0.2, 0.35, 0.5, 0.7, 1, 1.5], "l2_lambda": [0.5, 2, 8], "terms": TERMS},
    ),
    "Vowpal Wabbit, tuned": (
        build_vowpal_wabbit_factory,
        [
            {
                "explore": [
                    "--epsilon 0",
                    "--softmax --lambda 10",
                    "--softmax --lambda 25",
                    "--softmax --lambda 60",
                ],
                "update": [*UPDATES, "--cb_type dr -l 1", "--cb_type dr -l 4"],
                "terms": TERMS,
                "importance_weighted": [False, True],
            },
            {
                "explore": ["--squarecb --gamma_scale 1000"],
                "update": UPDATES,
                "terms": TERMS,
                "importance_weighted": [True],
            },
        ],
    ),
}


def compute_regrets(settings, policy):
    """Each user's cumulative regret after the last round."""
    return run_bandit(settings, {"policy": policy})["policy"].regret[:, -1]


def tune_parameters(settings, build_factory, search_space):
    """The best parameters in `search_space`, found on seeds other than that of `settings`."""
    candidates = [
        (values, []) for values in ParameterSampler(search_space, HALVING_STAGES[0][0], random_state=0)
    ]
    for stage, (survivor_count, users) in enumerate(HALVING_STAGES, 1):
        candidates, stage_settings = (
            candidates[:survivor_count],
            replace(settings, users=users, seed=settings.seed + stage),
        )
        for values, regrets in candidates:
            regrets.extend(compute_regrets(stage_settings, build_factory(stage_settings, **values)))
        candidates.sort(key=lambda entry: np.mean(entry[1]))
    return candidates[0][0]


def compare_policies(settings):
    """Each policy's regrets for one taste."""
    results = {
        name: compute_regrets(settings, policy) for name, policy in build_agent_factories(settings).items()
    }
    for name, (build_factory, search_space) in BASELINES.items():
        best = tune_parameters(settings, build_factory, search_space)
        print(f"{settings.taste}, {name}: {best}", file=sys.stderr)
        results[name] = compute_regrets(settings, build_factory(settings, **best))
    return results


def main(reward_functions=()):
    if not (find_spec("vowpalwabbit") and find_spec("mabwiser")):
        print("Skipped: the baseline libraries come with the extra `bench`.")
        return
    with threadpool_limits(1):
        columns = {
            taste: compare_policies(replace(TEST_SETTINGS, taste=taste))
            for taste in reward_functions or REWARD_FUNCTIONS
        }
    print(f"| total regret | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in next(iter(columns.values())):
        cells = [
            f"{column[name].mean():.1f} ± {compute_margin_of_error(column[name]):.1f}"
            for column in columns.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
