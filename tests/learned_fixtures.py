"""Small seeded logs, and a learned model that uses every term and context."""

from dataclasses import replace

import numpy as np
import pandas as pd

from explorank.data.logs.reader import read_log
from explorank.models import Model
from explorank.models.learned.behaviour import BEHAVIOUR_STATISTICS
from explorank.models.learned.contexts import CLOCK_CONTEXTS, CONTEXT_NAMES, PAST_CONTEXTS, STREAM_CONTEXTS
from explorank.models.learned.popularity import get_count_cutoff, recount_popularity
from explorank.models.learned.repeat_terms import REPEAT_TERMS
from explorank.models.learned.terms import STREAM_TERMS, TERM_NAMES
from explorank.models.model_file import validate_model_file
from explorank.models.priors import build_prior_table
from explorank.training.learned.population import build_population_entry
from explorank.training.replay.partitions import LocalPartitions
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers

FEATURES = ["a", "b", "c", "d"]
START_TIME = 1_700_000_000.0

# The inputs that need `population`, `clock` or the whole history; then those of a file without them.
STREAMING_TERMS = [name for name in TERM_NAMES if name in STREAM_TERMS or name in REPEAT_TERMS]
STREAMING_TERMS += ["affinity_recent", "affinity_history", "affinity_liked", "taste_of_liked"]
STREAMING_TERMS += ["affinity_last", "like_last", "category_like_latest", "rank_gap_history:0"]
STREAMING_CONTEXTS = [
    name for name in CONTEXT_NAMES if name in {*CLOCK_CONTEXTS, *PAST_CONTEXTS, *STREAM_CONTEXTS}
]
TERMS = [name for name in TERM_NAMES if name not in STREAMING_TERMS]
CONTEXTS = [name for name in CONTEXT_NAMES if name not in STREAMING_CONTEXTS]


def make_catalogue(count=30, seed=0):
    """Return items with tied and missing features, and optional categories and prior means."""
    rng = np.random.default_rng(seed)
    items = pd.DataFrame(rng.integers(0, 6, (count, 4)) + np.array([0, 0, 0.5, 100]), columns=FEATURES)
    items.loc[3, "b"] = np.nan
    items.insert(0, "item_id", [f"i{number:03}" for number in range(count)])
    items["category"] = rng.choice(np.array(["x", "y", "z", None]), count)
    items["prior_mean"] = np.where(rng.random(count) < 0.2, 4.0, np.nan)
    return items


def make_events(items, lengths, seed=0):
    """Return random choices over ten hours, with repeats, unrated choices and late ratings."""
    rng = np.random.default_rng(seed)
    frames = []
    for user, length in enumerate(lengths):
        time = START_TIME + np.sort(rng.uniform(0, 36_000, length)).round()
        item_rows = rng.integers(0, len(items), length)
        item_rows[1:] = np.where(rng.random(length - 1) < 0.2, item_rows[:-1], item_rows[1:])
        rating = np.where(rng.random(length) < 0.15, np.nan, rng.integers(1, 6, length))
        late = np.isfinite(rating) & (rng.random(length) < 0.2)
        columns = {
            "user_id": f"u{user:03}",
            "item_id": items["item_id"].to_numpy()[item_rows],
            "rating": rating,
        }
        frames.append(
            pd.DataFrame(columns | {"timestamp": time, "rated_at": np.where(late, time + 2000.5, np.nan)})
        )
    return pd.concat(frames, ignore_index=True)


def make_model_file(terms=tuple(TERMS), contexts=tuple(CONTEXTS), types=3, seed=0):
    """Return a model file with random weights, `types` latent classes, and the features `FEATURES`."""
    rng = np.random.default_rng(seed)
    counted_ids = [f"i{number:03}" for number in range(0, 30, 2)] + ["gone"]
    perceived = {"prior_mean": 3.2, "prior_variance": 1.0, "noise_variance": 0.3, "length_scale": 0.8}
    offsets = dict(zip(FEATURES, [0, 0, 0.5, 100], strict=True))
    learned = {
        "space": {
            "perceived": perceived | {"feature_scale": [1.7, 1.7, 2.0, 1.5]},
            "median_distance": 2.6,
            "neighbour_distance": 0.7,
            "rating_mean": 3.0,
            "rating_sd": 1.4,
            "salient": [
                {"feature": name, "values": [offset, offset + 2, offset + 5], "ranks": [0.1, 0.6, 0.9]}
                for name, offset in offsets.items()
            ],
        },
        "terms": list(terms),
        "contexts": list(contexts),
        "context_range": [[-3.0] * len(contexts), [5.0] * len(contexts)],
        "weights": rng.normal(0, 0.03, (len(terms), len(contexts))).tolist(),
        "type_weights": rng.normal(0, 0.2, (types, len(terms))).tolist(),
        "type_evidence": rng.normal(0, 0.2, (types, len(contexts))).tolist(),
        "habits": dict.fromkeys(BEHAVIOUR_STATISTICS, 0.3),
        "popularity": {
            "period": 3600,
            "half_lives": [5, 50, 500],
            "until": START_TIME + 4000,
            "items": counted_ids,
            "counts": rng.exponential([0.5, 2, 9], (len(counted_ids), 3)).tolist(),
        },
        "tastes": {"items": counted_ids, "vectors": rng.uniform(-0.5, 0.5, (len(counted_ids), 3)).tolist()},
    }
    return {
        "features": FEATURES,
        "feature_scale": [1.0, 2.0, 3.0, 2.0],
        "feature_mean": [2.5, 2.5, 3.0, 102.5],
        "prior_mean": 3.0,
        "item_means": {"i001": 4.5, "i002": 2.0},
        "prior_variance": 0.8,
        "offset_variance": 0.2,
        "noise_variance": 0.6,
        "length_scale": 1.2,
        "tau": 1.0,
        "learned": learned,
    }


def make_model(**settings):
    """Return the `Model` of `make_model_file(**settings)`."""
    return Model(**validate_model_file(make_model_file(**settings)))


def make_streaming_model_file(
    terms=("tried", "mean", *STREAMING_TERMS), contexts=("constant", *STREAMING_CONTEXTS), types=2
):
    """Return a model file as a fit writes it, with random weights and a snapshot from before `START_TIME`."""
    rng = np.random.default_rng(1)
    file = make_model_file(terms, contexts, types)
    items = make_catalogue()
    events = make_events(items[:24], [30, 20, 5], seed=9).drop(columns="rated_at")
    log = read_log(events.assign(timestamp=events["timestamp"] - 40_000), items)
    file["population"] = build_population_entry(
        LocalPartitions(Trials(log), Workers()), with_transitions=True
    )
    file["population"]["half_lives"] = [3, 10, 30, 100, 900]
    del file["learned"]["popularity"]
    file["learned"] |= {
        "clock": {"resolution": 20, "typical_gap": 500, "max_gap": 3000},
        "liking": {"threshold": 3.0, "scale": 0.8, "profile_weight": 60, "max_profile_weight": 10},
        "hidden": {
            "term_weights": rng.normal(0, 0.1, (5, len(terms))).tolist(),
            "context_weights": rng.normal(0, 0.1, (5, len(contexts))).tolist(),
            "output_weights": rng.normal(0, 0.5, 5).tolist(),
        },
    }
    return file


def make_periodic_file(model_file, item_ids):
    """Return `model_file` with the hourly `learned.popularity` of earlier releases as its only term."""
    popularity = {"period": 3600, "half_lives": [8, 120, 2400], "until": 0, "items": [], "counts": []}
    popularity = recount_popularity(popularity, item_ids, np.zeros(len(item_ids)), 1)
    learned = make_model_file(["popularity"], ["constant"], types=1)["learned"]
    learned |= {"space": model_file["learned"]["space"], "weights": [[1.0]], "popularity": popularity}
    file = {name: value for name, value in model_file.items() if name != "population"}
    return file | {"learned": learned}


def encode_catalogue(chooser, items):
    """Return the rows of a catalogue as `EncodedItems`."""
    own_means = items["prior_mean"].to_numpy()
    priors = build_prior_table(chooser.perceived, list(items["item_id"]), own_means).means
    categories = [None if pd.isna(name) else name for name in items["category"]]
    return chooser.encode_items(list(items["item_id"]), items[FEATURES].to_numpy(float), categories, priors)


def rebuild_popularity(model, item_ids, times, now, weight=1):
    """Return `model` with its popularity counted up to the start of the period that contains `now`."""
    if not (previous := (model.learned or {}).get("popularity")):
        return model
    until = get_count_cutoff(previous, now)
    popularity = recount_popularity(previous, item_ids, np.array(times, float), until, weight)
    return replace(model, learned={**model.learned, "popularity": popularity})
