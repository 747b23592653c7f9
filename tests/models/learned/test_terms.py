"""Each term and context against a naive implementation. Stored model files depend on these definitions."""

import numpy as np
import pytest

from explorank.models.learned import Chooser
from explorank.models.learned.contexts import compute_history_contexts
from tests import learned_fixtures
from tests.learned_fixtures import CONTEXTS, TERMS
from tests.reference import textbook

ITEMS = learned_fixtures.make_catalogue().assign(prior_mean=np.nan)
MODEL = learned_fixtures.make_model()
SPACE, COUNTS, EMBEDDINGS = (MODEL.learned[name] for name in ("space", "popularity", "tastes"))
RAW = ITEMS[learned_fixtures.FEATURES].fillna(2.5).to_numpy()
X = (RAW - MODEL.feature_mean) / SPACE["perceived"]["feature_scale"]
CATEGORY = ITEMS["category"].fillna("").to_numpy()
ECCENTRICITY = np.log1p((X**2).sum(axis=1) / 2.6**2)
RANKS = [
    np.interp(RAW[:, column], entry["values"], entry["ranks"])
    for column, entry in enumerate(SPACE["salient"])
]
POPULARITY, VECTOR = np.zeros((2, len(ITEMS), 3))
POPULARITY[::2] = np.log(1 + np.array(COUNTS["counts"][:-1]) / [0.05, 0.1, 0.3])
VECTOR[::2] = EMBEDDINGS["vectors"][:-1]
MEAN, SD = np.linspace(1, 5, len(ITEMS)), np.linspace(1, 0.2, len(ITEMS))


def compute_squared_distance(a, b):
    return np.sum((a - b) ** 2) / 0.7**2


class ReferenceHistory:
    def __init__(self, length):
        events = learned_fixtures.make_events(ITEMS, [length], seed=length)
        self.chosen, self.ratings = (
            events["item_id"].str[1:].astype(int).to_numpy(),
            events["rating"].to_numpy(),
        )
        self.recent, self.scores = self.chosen[::-1][:32], (self.ratings[::-1][:32] - 3) / 1.4
        self.last, self.second_last = self.recent[:2]
        self.best = self.recent[np.nanargmax(self.scores)]
        self.recency_weights = 0.8 ** np.arange(len(self.recent)) / np.sum(0.8 ** np.arange(len(self.recent)))
        self.blended_weights = (self.recency_weights + 1 / len(self.recent)) / 2
        chooser = Chooser(MODEL)
        items = learned_fixtures.encode_catalogue(chooser, ITEMS)
        self.state = chooser.build_state(items.take(self.chosen), self.ratings)
        self.values = chooser.rank_items(
            self.state, items, MEAN, SD, np.isin(range(len(ITEMS)), self.chosen)
        ).values

    def compute_group_score(self, members):
        return np.nansum(self.scores[members]) / (np.isfinite(self.scores[members]).sum() + 0.5)

    def compute_log_density(self, values, item, bandwidth=1.0):
        return np.log(
            self.blended_weights @ (1 / (1 + ((values[self.recent] - values[item]) / bandwidth) ** 2))
        )


def compute_expected_terms(history, item):
    rated = np.isfinite(history.ratings)
    gp = {"prior_mean": 3.2, "length_scale": 0.8, "noise_variance": 0.3}
    (mean,), (sd,) = textbook.predict_gp(X[history.chosen[rated]], history.ratings[rated], X[[item]], **gp)
    distances = np.array([compute_squared_distance(X[item], X[other]) for other in history.recent])
    to_extrapolation, similarity = (
        compute_squared_distance(X[item], 2 * X[history.last] - X[history.second_last]),
        1 / (1 + distances),
    )
    same, same_category = (
        history.recent == item,
        (CATEGORY[history.recent] == CATEGORY[item]) & bool(CATEGORY[item]),
    )
    (buzz, trend, popularity), embedding_similarity = POPULARITY[item], VECTOR[history.recent] @ VECTOR[item]
    terms = {
        "tried": item in history.chosen,
        "mean": (MEAN[item] - 3) / 1.4,
        "sd": SD[item] / 1.4,
        "perceived_mean": (mean - 3) / 1.4,
        "perceived_sd": sd / 1.4,
        "eccentricity": ECCENTRICITY[item],
        "rank_squared:0": RANKS[0][item] ** 2,
        "trend_times_popularity": trend * popularity,
        "rank_times_trend:0": RANKS[0][item] * trend,
        "rank_times_popularity:0": RANKS[0][item] * popularity,
        "obscurity": np.exp(-4 * popularity),
        "times_chosen": np.log(1 + same.sum()),
        "chosen_lately": history.recency_weights @ same,
        "own_rating": history.compute_group_score(same),
        "log_distance_from_second_last": np.log(distances[1] + 0.25),
        "log_distance_from_course": np.log(to_extrapolation + 0.25),
        "on_course": np.exp(-2 * to_extrapolation) * (history.last != history.second_last),
        "near_history": np.log(similarity.mean()),
        "near_recent": np.log(history.recency_weights @ similarity),
        "near_liked": np.nansum((history.scores - np.nanmean(history.scores)) * similarity)
        / similarity.sum(),
        "category_of_last": same_category[0],
        "category_share": same_category.mean(),
        "category_tried": same_category.any(),
        "category_rating": history.compute_group_score(same_category),
        "popularity_like_recent": history.compute_log_density(POPULARITY[:, 2], item),
        "taste_of_last": embedding_similarity[0],
        "taste_of_recent": history.recency_weights @ embedding_similarity,
        "taste_of_history": embedding_similarity.mean(),
        "taste_of_closest": np.log(history.blended_weights @ np.exp(6 * embedding_similarity)),
        "taste_times_popularity": history.recency_weights @ embedding_similarity * popularity,
        "distinct_taste": VECTOR[item] @ VECTOR[item],
    }
    for name, value in {"buzz": buzz, "trend": trend, "popularity": popularity}.items():
        terms |= {name: value, f"{name}_squared": value**2}
    for name, other in {
        "last": history.last,
        "best": history.best,
        "tried": history.recent[distances.argmin()],
    }.items():
        distance = compute_squared_distance(X[item], X[other])
        terms[f"distance_from_{name}"], terms[f"log_distance_from_{name}"] = (
            (distance + 0.25) ** 0.5,
            np.log(distance + 0.25),
        )
        terms[f"next_to_{name}"] = np.exp(-distance / 2)
        terms[f"is_{name}"], terms[f"features_of_{name}"] = item == other, np.mean(X[item] == X[other])
    for slot, ranks in enumerate(RANKS):
        terms[f"value:{slot}"] = (RAW[item, slot] - SPACE["salient"][slot]["values"][0]) / 2.5 - 1
        terms[f"rank:{slot}"] = ranks[item]
        terms[f"rank_like_recent:{slot}"] = history.compute_log_density(ranks, item, 0.06)
        terms[f"rank_from_last:{slot}"] = np.log(abs(ranks[item] - ranks[history.last]) + 0.06)
    return [terms[name] for name in TERMS]


def compute_expected_transition(chosen, t):
    """Return the value at choice t of each behaviour statistic that includes that transition."""
    transition = {"eccentricity": ECCENTRICITY[chosen[t]]}
    current, last = chosen[t], chosen[t - 1]
    if t:
        transition["staying"] = current == last
    if t and current != last:
        transition["returning"] = current in chosen[max(t - 32, 0) : t]
        transition["step_length"] = np.log(compute_squared_distance(X[current], X[last]) + 0.25)
        transition["short_steps"] = np.exp(-compute_squared_distance(X[current], X[last]) / 3)
        transition["keeping_features"] = np.mean(X[current] == X[last])
        transition["keeping_category"] = CATEGORY[current] == CATEGORY[last]
    if t > 1 and current != last:
        transition["keeping_course"] = np.exp(
            -2 * compute_squared_distance(X[current], 2 * X[last] - X[chosen[t - 2]])
        )
    return transition


def compute_expected_contexts(history):
    count, scores = len(history.chosen), history.scores
    change = np.nan_to_num(scores[0] - scores[1])
    contexts = {
        "constant": 1,
        "new": 0,
        "novice": 1 / (1 + count),
        "experience": np.log(1 + min(count, 128)),
        "seniority": np.log(1 + min(count, 256)),
        "evidence": np.log(1 + np.sum(COUNTS["counts"], axis=0)[2] / 100),
        "last_unrated": np.isnan(scores[0]),
        "last_rating": np.nan_to_num(scores[0]),
        "last_rating_squared": np.nan_to_num(scores[0]) ** 2,
        "mean_rating": np.nanmean(scores),
        "best_rating": np.nanmax(scores),
        "shortfall": np.log(1 + 10 * np.nan_to_num(np.nanmax(scores) - scores[0])),
        "rating_change": change,
        "improved": change > 0,
        "just_moved": history.last != history.second_last,
        "last_step": np.log(compute_squared_distance(X[history.last], X[history.second_last]) + 0.25),
        "last_trend": POPULARITY[history.last, 1],
        "last_popularity": POPULARITY[history.last, 2],
        "following_trends": POPULARITY[history.recent, 1].mean(),
        "following_popularity": POPULARITY[history.recent, 2].mean(),
        "usual_rank:0": RANKS[0][history.recent].mean(),
        "usual_rank:1": RANKS[1][history.recent].mean(),
    }
    transitions = [compute_expected_transition(history.chosen, t) for t in reversed(range(count))][:128]
    for statistic, global_mean in MODEL.learned["habits"].items():
        for name, decay in ((statistic, 1.0), (f"{statistic}_lately", 0.6)):
            weights, values = np.transpose(
                [
                    (decay**age, transition[statistic])
                    for age, transition in enumerate(transitions)
                    if statistic in transition
                ]
            )
            contexts[name] = weights @ (values - global_mean) / (weights.sum() + 2)
    return [contexts[name] for name in CONTEXTS]


@pytest.mark.parametrize("length", [5, 9, 33, 300])
def test_terms_and_contexts_match_their_formulas(length):
    history = ReferenceHistory(length)
    for item in range(len(ITEMS)):
        np.testing.assert_allclose(history.values[:, item], compute_expected_terms(history, item), atol=1e-4)
    actual = compute_history_contexts(history.state.history, list(CONTEXTS))[0]
    np.testing.assert_allclose(actual, compute_expected_contexts(history), atol=1e-5)
