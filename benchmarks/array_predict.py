"""`predict` in process, against scikit-learn's GP and against Vowpal Wabbit's `cb_explore_adf`.

The candidates have 32 features, and the user has 50 ratings. The baselines have learned from the ratings
before timing starts. Each side is timed from each form in which a caller may hold the candidates.
"""

import argparse
import time
import timeit
from functools import partial
from importlib.util import find_spec

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from threadpoolctl import threadpool_limits

from benchmarks.bandit import format_actions
from benchmarks.measurement import print_header, print_row
from explorank.models import Beliefs, Model, Options, predict

FEATURE_COUNT = 32
RATING_COUNT = 50
VOWPAL_WABBIT_CANDIDATE_COUNT = 1000
ROUND_COUNT = 9
MODEL = Model(prior_mean=3, length_scale=FEATURE_COUNT**0.5)
FORMS = "a plain array", "`Options` built in the call", "prebuilt `Beliefs` and `Options`"


def prepare_explorank_cases(features, ratings):
    """Returns a function for each of `FORMS`. All but the last include conditioning on the ratings."""
    chosen = features[:RATING_COUNT]
    return [
        partial(predict, MODEL, chosen, ratings, features),
        lambda: predict(MODEL, chosen, ratings, Options(MODEL, features)),
        partial(Beliefs(MODEL, chosen, ratings).predict, Options(MODEL, features)),
    ]


def prepare_scikit_learn_cases(features, ratings):
    regressor = GaussianProcessRegressor(RBF(MODEL.length_scale), alpha=1, optimizer=None)
    predict_moments = partial(regressor.fit(features[:RATING_COUNT], ratings - 3).predict, features, True)
    mean, sd = predict_moments()
    for case, tolerance in zip(prepare_explorank_cases(features, ratings), (1e-10, 1e-4, 1e-4), strict=True):
        prediction = case()
        np.testing.assert_allclose([prediction.mean - 3, prediction.sd], [mean, sd], rtol=0, atol=tolerance)
    return {"scikit-learn's `predict`": predict_moments}


def prepare_vowpal_wabbit_cases(features, ratings):
    from vowpalwabbit import Workspace

    learner, lines = Workspace("--cb_explore_adf --quiet"), format_actions(features)
    for item, rating in enumerate(ratings):
        learner.learn([*lines[:item], f"0:{3 - rating}:1 {lines[item]}", *lines[item + 1 :]])
    parsed, names = learner.parse(lines), [str(column) for column in range(FEATURE_COUNT)]

    def predict_from_arrays():
        actions = [learner.example({"a": dict(zip(names, row, strict=True))}) for row in features.tolist()]
        for action in actions:
            action.setup_example()
        probabilities = learner.predict(actions)
        learner.finish_example(actions)
        return probabilities

    cases = {
        "Vowpal Wabbit, from arrays as dictionaries": predict_from_arrays,
        "Vowpal Wabbit, from arrays as text": lambda: learner.predict(format_actions(features)),
        "Vowpal Wabbit, from prebuilt text": lambda: learner.predict(lines),
        "Vowpal Wabbit, from pre-parsed examples": lambda: learner.predict(parsed),
    }
    assert len({np.argmax(case()) for case in cases.values()}) == 1
    return cases


def measure_milliseconds(cases):
    """The median CPU time of each case. Rounds are interleaved, so that machine load affects all alike."""
    timers = [timeit.Timer(case, timer=time.process_time) for case in cases]
    runs = [(timer, max(int(0.03 / timer.timeit(1)), 1)) for timer in timers]
    times = [
        [timer.timeit(call_count) / call_count for timer, call_count in runs] for _ in range(ROUND_COUNT)
    ]
    return 1e3 * np.median(times, axis=0)


def compare_cases(prepare_baseline_cases, candidate_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(candidate_count, FEATURE_COUNT))
    ratings = rng.integers(1, 6, RATING_COUNT).astype(float)
    baselines = prepare_baseline_cases(features, ratings)
    times = measure_milliseconds([*prepare_explorank_cases(features, ratings), *baselines.values()])
    for name, baseline_time in zip(baselines, times[len(FORMS) :], strict=True):
        cells = (f"{own_time:.2f} ({baseline_time / own_time:.1f}×)" for own_time in times[: len(FORMS)])
        print_row(f"{candidate_count:,}", name, f"{baseline_time:.2f}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, nargs="+", default=[1000, 10_000, 100_000])
    options = parser.parse_args()
    print_header("candidates", "baseline", "baseline ms", *(f"{form}, ms" for form in FORMS))
    with threadpool_limits(1):
        for candidate_count in options.candidates:
            compare_cases(prepare_scikit_learn_cases, candidate_count)
        if find_spec("vowpalwabbit"):
            compare_cases(prepare_vowpal_wabbit_cases, VOWPAL_WABBIT_CANDIDATE_COUNT)
        else:
            print("\nSkipped Vowpal Wabbit, which comes with the extra `bench`.")


if __name__ == "__main__":
    main()
