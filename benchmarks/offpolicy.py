"""How often the 95% intervals of `explorank offpolicy` cover the true value.

    python -m benchmarks.offpolicy [--logs 200]

Each log comes from the service's own engine and goes through an export. Simulated users are shown one item
at a time by softmax, and are likelier to rate what they like. The true value of a policy is computed from
the service's responses under that model and the simulation's expected ratings, over all decisions.
"""

import argparse
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy.special import expit

from explorank.evaluation.decisions import estimate_value
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import put_items
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, record_ratings
from explorank.service.engine.registry import store_model
from explorank.service.engine.service import Service
from explorank.service.settings import Settings, StoreSettings
from explorank.service.transfer.export import export_store

USER_COUNT, MEAN_VISITS, ITEM_COUNT = 200, 6, 10
PRIORS = {"prior_mean": 3.0, "prior_variance": 1.0, "noise_variance": 0.5}
LOGGING_MODEL = PRIORS | {"length_scale": 3.0, "beta": 1.0, "tau": 1.0}
TARGET_MODEL = PRIORS | {"length_scale": 1.0, "beta": 0.3, "tau": 0.2}
CASES = [("softmax", None), ("ucb", None), ("softmax", 0.0)]  # (policy, what unrated counts as)
FEATURES = np.random.default_rng(0).normal(size=(ITEM_COUNT, 2))


def simulate_decision(service, user_id, expected_ratings, rng, totals):
    """Adds to `totals` each policy's expected rating given, probability of a rating, and 1."""
    rated = expit(expected_ratings - 2)
    other = rank_candidates(service, RankRequest(user_id, model="other")).options
    items = [int(option.item_id) for option in other]
    outcomes = np.column_stack([expected_ratings * rated, rated, np.ones(ITEM_COUNT)])[items]
    totals["softmax"] += [option.probability for option in other] @ outcomes
    totals["ucb"] += outcomes[0]
    ranking = rank_candidates(
        service, RankRequest(user_id, top_k=1, policy="softmax", seed=int(rng.integers(2**62)), log=True)
    )
    item = int(ranking.options[0].item_id)
    if rng.random() < rated[item]:
        rating = rng.normal(expected_ratings[item], 0.5)
        record_ratings(
            service,
            [RatingRequest(user_id, ItemInput(str(item)), rating, decision_id=int(ranking.decision_id, 16))],
        )


def write_log(directory, seed, totals):
    rng = np.random.default_rng(seed)
    service = Service(Settings(StoreSettings(data_dir=directory / "store"), model=LOGGING_MODEL))
    with closing(service.store):
        put_items(
            service, [ItemInput(str(n), {"x": x, "y": y}) for n, (x, y) in enumerate(FEATURES.tolist())]
        )
        store_model(service.get_shared_state(), "other", TARGET_MODEL)
        for user in range(USER_COUNT):
            expected_ratings = 3 + rng.normal(0, 0.5) + FEATURES @ rng.normal([0.3, 0], 0.6)
            for _ in range(rng.geometric(1 / MEAN_VISITS)):
                simulate_decision(service, str(user), expected_ratings, rng, totals)
        export_store(service, directory / "export")


def format_rows(case, results, totals):
    policy, unrated = case
    rating_sum, rated, decisions = totals[policy]
    truth = rating_sum / (rated if unrated is None else decisions)
    estimated = [result for result in results if not result.refusal]
    size = np.median([result.effective_sample_size for result in results])
    for name in ("snips", "doubly_robust"):
        values, low, high = np.array(
            [(r.estimates[name].value, *r.estimates[name].interval) for r in estimated]
        ).T
        covered = np.sum((low <= truth) & (truth <= high))
        counted = "nothing" if unrated is None else f"{unrated:g}"
        yield (
            f"| {policy} | {counted} | {name} | {truth:.3f} | {values.mean():.3f} "
            f"| {covered} of {len(estimated)} ({covered / len(estimated):.1%}) | {np.mean(high - low):.2f} "
            f"| {size:.0f} | {len(results) - len(estimated)} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--logs", type=int, default=200)
    totals, results = defaultdict(lambda: np.zeros(3)), defaultdict(list)
    for seed in range(parser.parse_args().logs):
        with tempfile.TemporaryDirectory() as directory:
            write_log(Path(directory), seed, totals)
            for policy, unrated in CASES:
                result = estimate_value(Path(directory, "export"), "other", policy=policy, unrated=unrated)
                results[policy, unrated].append(result)
    print("| policy | unrated as | estimator | truth | mean estimate | covered | width | ESS | no estimate |")
    print("|---" * 9 + "|")
    for case, case_results in results.items():
        print(*format_rows(case, case_results, totals), sep="\n")


if __name__ == "__main__":
    main()
