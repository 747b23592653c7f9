import json
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from explorank.models import InputError, complete
from explorank.models.learned import Chooser
from explorank.models.model_file import validate_model_file
from tests import learned_fixtures

REMOVED = object()


def make_modified_file(path, value):
    file = json.loads(json.dumps(learned_fixtures.make_model_file()))
    parent = reduce(getitem, path[:-1], file)
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return file


def list_paths(value, path=()):
    keys = value if isinstance(value, dict) else range(min(len(value), 1)) if isinstance(value, list) else ()
    return [
        child_path for key in keys for child_path in [(*path, key), *list_paths(value[key], (*path, key))]
    ]


def test_learned_entry_round_trips_through_json():
    file = learned_fixtures.make_model_file()
    stored = json.dumps(complete(validate_model_file(file)).to_file(), allow_nan=False)
    assert validate_model_file(json.loads(stored))["learned"] == file["learned"]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("learned", "terms", 0), "unknown", r"learned.terms\[0\]: 'unknown' is not known"),
        (("learned", "terms", 0), "mean", "learned.terms: must have distinct names"),
        (("learned", "weights", 0), REMOVED, "learned.weights: must have"),
        (("learned", "weights", 0, 0), True, "learned.weights: must contain only numbers"),
        (("learned", "weights", 0, 0), float("nan"), "learned.weights: must contain numbers from"),
        (("learned", "weights", 0, 0), REMOVED, "equal length"),
        (("learned", "type_evidence", 0), REMOVED, "learned.type_evidence: must have 3 rows"),
        (("learned", "context_range", 0, 0), 9, "learned.context_range"),
        (("learned", "habits", "staying"), REMOVED, "lacks 'staying'"),
        (("learned", "popularity", "counts", 0, 0), -1, "learned.popularity.counts"),
        (("learned", "popularity", "items", 0), 7, "learned.popularity.items"),
        (("learned", "popularity", "period"), 0, "learned.popularity.period"),
        (("learned", "tastes", "vectors", 0), [1, 1, 1], "norm of at most 1"),
        (("learned", "space", "salient", 0), REMOVED, "needs more entries"),
        (("learned", "space", "salient", 0, "feature"), "e", "'e' is not in `features`"),
        (("learned", "space", "salient", 0, "values", 0), 9, "strictly increasing"),
        (("learned", "space", "perceived", "feature_scale", 0), REMOVED, "each of the 4 features"),
        (("learned", "unknown"), 1, "learned.unknown"),
        (("feature_mean",), REMOVED, "feature_mean: is required"),
    ],
)
def test_validation_error_names_the_field(path, value, message):
    with pytest.raises(InputError, match=message):
        validate_model_file(make_modified_file(path, value))


@settings(max_examples=400)
@example(("learned", "weights", 0, 0), 1e9)  # valid, so the assertion always runs at least once
@given(
    st.sampled_from(list_paths(learned_fixtures.make_model_file()["learned"], ("learned",))),
    st.sampled_from([REMOVED, None, True, "x", [], [[]], {}, 0, -1, 1e-30, 1e9, 1e30, 10**400]),
)
def test_modified_file_is_rejected_or_ranks(path, value):
    model = None
    with suppress(InputError):
        model = complete(validate_model_file(make_modified_file(path, value)))
    if model is not None:
        chooser = Chooser(
            learned_fixtures.rebuild_popularity(
                model, ["i001"], [learned_fixtures.START_TIME + 5000], learned_fixtures.START_TIME + 20_000
            )
        )
        items = learned_fixtures.encode_catalogue(chooser, learned_fixtures.make_catalogue())
        state = chooser.build_state(items.take(np.arange(4)), np.array([1, 5, np.nan, 2]))
        ranking = chooser.rank_items(state, items, np.ones(30), np.ones(30), np.arange(30) < 4)
        assert np.exp(ranking.log_probability).sum() == pytest.approx(1)
