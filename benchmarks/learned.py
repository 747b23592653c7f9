"""Predictive accuracy of `learned`.

    python -m benchmarks.learned [public] [simulated] [ablation] [first-occurrence]

Every figure is held out: over five folds of users or, in the last two sections, on half of the users. Without
arguments it runs the first two.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.measurement import DATA_DIRECTORY, has_public_data, print_table, run_sections
from explorank.data.logs.event_log import EventLog
from explorank.evaluation import evaluate, read_log
from explorank.evaluation.simulation.city import CitySettings, simulate_city
from explorank.evaluation.simulation.sampling import sample_softmax
from explorank.models import Model
from explorank.models.batches import ItemPool
from explorank.models.kernels import RBF
from explorank.models.learned.behaviour import BEHAVIOUR_STATISTICS
from explorank.models.learned.contexts import CONTEXT_NAMES
from explorank.models.learned.population_terms import TRANSITION_TERMS
from explorank.models.learned.terms import EMBEDDING_TERMS, PERCEIVED_TERMS, TERM_NAMES
from explorank.models.predictor import Predictor
from explorank.training.estimators.interface import Estimator, Training
from explorank.training.learned import sampling
from explorank.training.learned.estimator import LearnedEstimator
from explorank.training.learned.first_occurrence import FirstOccurrenceBias
from explorank.training.learned.input_filters import POPULATION_INPUTS
from explorank.training.metrics import compute_chosen_log_probabilities
from explorank.training.registry import ESTIMATORS
from explorank.training.replay.trials import Trials

ALTERNATIVES = {"books": "all", "grid_search": "all", "movies": 99}

POSTERIOR_TERMS = ["mean", "sd", *PERCEIVED_TERMS]
DISTANCE_TERMS = [
    name for name in TERM_NAMES if any(part in name for part in ("distance", "next_to", "near_", "course"))
]
SINGLE_FEATURES = [
    name for name in [*TERM_NAMES, *CONTEXT_NAMES] if ":" in name or name.startswith("features_of")
]
ABLATIONS = {
    "the whole model": LearnedEstimator(),
    "without the hidden layer": LearnedEstimator(unit_count=0),
    "without transitions": LearnedEstimator(TRANSITION_TERMS),
    "without latent classes": LearnedEstimator(class_count=1),
    "without classes and behaviour statistics": LearnedEstimator(
        [name for name in CONTEXT_NAMES if name.removesuffix("_lately") in BEHAVIOUR_STATISTICS], 1
    ),
    "without classes and any context": LearnedEstimator(set(CONTEXT_NAMES) - {"constant", "new"}, 1),
    "without the posteriors": LearnedEstimator(POSTERIOR_TERMS),
    "without distances": LearnedEstimator(DISTANCE_TERMS),
    "without single features": LearnedEstimator(SINGLE_FEATURES),
    "without item embeddings": LearnedEstimator(EMBEDDING_TERMS),
    "without item embeddings and popularity": LearnedEstimator(POPULATION_INPUTS),
}


def read_public_logs() -> Iterator[tuple[str, EventLog]]:
    if not has_public_data("books, grid_search and movies"):
        return
    for name in ALTERNATIVES:
        yield name, read_log(DATA_DIRECTORY / name / "events.csv", DATA_DIRECTORY / name / "items.csv")


def compute_running_rate_loss(log: EventLog) -> float:
    """The log loss of each user's explore rate so far, by Laplace's rule: the better of by episode or not."""
    scored = (log.position > 0) & ~log.forced
    choices = pd.DataFrame({"user": log.user, "history": log.history, "explored": log.explored * 1.0})[scored]
    choices = choices.iloc[np.argsort(log.time[scored], kind="stable")]
    losses = []
    for by in ("user", "history"):
        groups = choices.groupby(by)["explored"]
        rate = (groups.cumsum() - choices["explored"] + 1) / (groups.cumcount() + 2)
        losses.append(-np.log(np.where(choices["explored"], rate, 1 - rate)).mean())
    return min(losses)


def simulate_grid_task(agent: Model, users: int, trials: int, seed: int = 0) -> EventLog:
    """Users who follow `agent` on a 10 × 10 grid, each with smooth rewards of their own (ℓ = 2)."""
    rng = np.random.default_rng(seed)
    cells = np.indices((10, 10)).reshape(2, -1).T.astype(float)
    values = rng.multivariate_normal(
        np.zeros(100), RBF.compute_matrix(cells / 2, cells / 2), users, method="eigh"
    )
    predictor, item_ids = Predictor(agent), np.arange(100)
    pool = ItemPool(agent.scale_features(cells), agent.get_market_mean())
    chosen, ratings = np.empty((users, trials), np.intp), np.empty((users, trials))
    for t in range(trials):
        logits = np.zeros((users, 100))
        if t:
            logits = predictor.compute_next_logits(
                pool, chosen=chosen[:, :t], ratings=ratings[:, :t], offered=item_ids[None]
            )
        chosen[:, t] = sample_softmax(logits, rng)
        ratings[:, t] = values[np.arange(users), chosen[:, t]] + rng.normal(0, 0.3, users)
    events = {"user_id": np.repeat(np.arange(users), trials), "item_id": chosen.ravel()}
    events |= {"rating": ratings.ravel(), "timestamp": np.tile(np.arange(trials), users)}
    return read_log(
        pd.DataFrame(events), pd.DataFrame({"item_id": item_ids, "x": cells[:, 0], "y": cells[:, 1]})
    )


def build_grid_agent(**values: float) -> Model:
    return Model(features=["x", "y"], feature_scale=[1.0, 1.0], **values)


def measure_public_data() -> None:
    choices, ratings = [], []
    for name, log in read_public_logs():
        result = evaluate(log, ["gp-ucb", "popularity", "bias", "learned"], alternatives=ALTERNATIVES[name])
        learned = result["learned"]
        others = [result[each].pseudo_r2 for each in ("gp-ucb", "popularity")]
        interval = "{:.3f} to {:.3f}".format(*learned.interval)
        choices.append([name, *others, learned.pseudo_r2, interval])
        errors = [result[each].rating_rmse for each in ("gp-ucb", "bias", "learned")]
        exploration_metrics = (
            learned.explore_calibration_error,
            learned.explore_log_loss,
            compute_running_rate_loss(log),
        )
        ratings.append([name, *errors, learned.rating_coverage, *exploration_metrics])
    print_table(["pseudo-R²", "gp-ucb", "popularity", "learned", "95% interval"], choices)
    header = ["RMSE", "gp-ucb", "bias", "learned", "90% coverage"]
    print_table(
        [*header, "explore calibration error", "explore log loss", "that of the running rate"], ratings
    )


def measure_simulated_data() -> None:
    def generate_cases() -> Iterator[tuple[str, EventLog, Model]]:
        city = simulate_city(CitySettings(users=1500))
        yield "a city, 1,500 × 8 orders", city.log(), city.model
        for label, users, trials, agent in [
            ("a grid, 300 × 20 choices", 300, 20, build_grid_agent(length_scale=1, beta=0.5, tau=0.2)),
            (
                "a grid, 60 × 100 choices",
                60,
                100,
                build_grid_agent(length_scale=3, noise_variance=0.03, tau=0.3),
            ),
            ("random choosers, 300 × 20", 300, 20, build_grid_agent(tau=1e9)),
            ("random choosers, 30 × 10", 30, 10, build_grid_agent(tau=1e9)),
        ]:
            yield label, simulate_grid_task(agent, users, trials), agent

    results = (
        (label, evaluate(log, {"true": true_model, "learned": "learned"}))
        for label, log, true_model in generate_cases()
    )
    rows = ([label, *(model.pseudo_r2 for model in result.models)] for label, result in results)
    print_table(["pseudo-R² on simulated users", "true model", "learned"], rows)


def score_holdout(trials: Trials, estimator: Estimator, known_only: bool = False) -> float:
    """The pseudo-R² of every second user, after a fit to the others.

    With `known_only`, items with no earlier choice count neither as choices nor as options.
    """
    tested = np.arange(len(trials.log.users)) % 2 == 1
    scorer, log_likelihood, null_log_likelihood = estimator.fit(Training(trials, ~tested, tested)), 0.0, 0.0
    log, first_occurrence = trials.log, FirstOccurrenceBias(trials)
    for batch in trials.iter_batches(tested[trials.log.user]):
        scored, penalty = batch.scored, np.zeros(batch.shape)
        if known_only:
            scored = scored & first_occurrence.was_chosen_before(log.item[batch.trials], batch.trials)
            penalty[
                ~first_occurrence.was_chosen_before(log.items.item[batch.options], batch.trials[..., None])
            ] = -1e4
        log_likelihood += compute_chosen_log_probabilities(batch, scorer.forecast(batch).logits + penalty)[
            scored
        ].sum()
        null_log_likelihood += compute_chosen_log_probabilities(batch, penalty)[scored].sum()
    return 1 - log_likelihood / null_log_likelihood


def measure_ablations() -> None:
    columns = {name: Trials(log, ALTERNATIVES[name]) for name, log in read_public_logs()}
    rows = (
        [label, *(score_holdout(trials, estimator) for trials in columns.values())]
        for label, estimator in ABLATIONS.items()
    )
    print_table(["pseudo-R²", *columns], rows)


def measure_first_occurrence_bias() -> None:
    if not has_public_data("movies"):
        return
    trials = Trials(read_log(DATA_DIRECTORY / "movies"), ALTERNATIVES["movies"])
    known = [
        [estimator, score_holdout(trials, ESTIMATORS[estimator], True)]
        for estimator in ("popularity", "learned")
    ]
    print_table(["`movies`, among films that had an earlier rating", "pseudo-R²"], known)
    guards = {
        "default": nullcontext(),
        "comparable items only": patch.object(
            sampling, "detect_first_occurrence_bias", return_value=FirstOccurrenceBias(trials)
        ),
        "comparable items, no population terms": patch.object(
            FirstOccurrenceBias, "exceeds_random_rate", return_value=True
        ),
    }
    rows = []
    for label, guard in guards.items():
        with guard:
            rows.append([label, score_holdout(trials, ESTIMATORS["learned"])])
    print_table(["`movies`, by how `learned` is fitted", "pseudo-R²"], rows)


if __name__ == "__main__":
    sections = {
        "public": measure_public_data,
        "simulated": measure_simulated_data,
        "ablation": measure_ablations,
        "first-occurrence": measure_first_occurrence_bias,
    }
    run_sections(sections, default_names=["public", "simulated"])
