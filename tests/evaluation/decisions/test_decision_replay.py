import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from explorank.data.times import get_current_time
from explorank.evaluation import fit_model
from explorank.evaluation.decisions import estimate_value, replay_decisions
from explorank.evaluation.simulation.city import CitySettings, simulate_city
from explorank.models import read_model_file
from explorank.models.errors import InputError
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.statistics import update_popularity
from explorank.service.transfer.export import export_store
from explorank.service.transfer.log_import import import_log
from explorank.service.transfer.restore import restore_export
from tests.learned_fixtures import make_periodic_file
from tests.traffic import TrafficGenerator, open_service, record_rating, run_command


def assert_replay_matches(directory, traffic, tolerance=1e-6):
    table = replay_decisions(directory).table.set_index(["user_id", "decision_id"])
    assert set(table.index[table["error"].isna()]) == traffic.stale_decisions
    for key, response in traffic.responses.items():
        if key not in traffic.stale_decisions:
            row = table.loc[key]
            replayed = dict(zip(row["shown"], row["replayed"], strict=True))
            served = {option.item_id: option.probability for option in response.options}
            assert replayed == pytest.approx(served, abs=tolerance)


@pytest.mark.parametrize("seed", range(3))
def test_every_decision_replays_as_it_was_served(tmp_path, seed):
    with open_service(tmp_path / "store") as service:
        traffic = TrafficGenerator(service, seed).run_steps(200)
        export_store(service, tmp_path / "out")
    assert_replay_matches(tmp_path / "out", traffic)


def test_decisions_replay_after_a_restore_renumbers_item_versions(tmp_path):
    with (
        open_service(tmp_path / "store") as service,
        open_service(tmp_path / "moved", rating_range=(1, 5)) as restored,
    ):
        traffic = TrafficGenerator(service, 7).run_steps(80)
        export_store(service, tmp_path / "first")
        restored.get_shared_state()
        restore_export(restored, tmp_path / "first")
        export_store(restored, tmp_path / "second")
        assert restored.store.get_head()[0] > service.store.get_head()[0]
    assert_replay_matches(tmp_path / "second", traffic)


@pytest.mark.parametrize("is_periodic", [True, False])
def test_learned_model_replays_across_popularity_updates_and_a_restore(is_periodic, tmp_path):
    def compute_loyalty_effect(context):
        return 2.0 * (context.candidates % 7 == 0) + 1.5 * context.tried

    city = simulate_city(CitySettings(users=200, markets=2, items=12, choice_effect=compute_loyalty_effect))
    model_file = fit_model(city.log(), "learned").model.to_file()
    served = {}
    if is_periodic:
        model_file = json.loads(json.dumps(make_periodic_file(model_file, list(city.events.item_id))))
    rng = np.random.default_rng(0)
    with (
        open_service(tmp_path / "store", model=model_file) as service,
        open_service(tmp_path / "moved") as restored,
    ):
        import_log(service, city.events, city.items)
        for seed, event in enumerate(city.events[:400].itertuples()):
            request = RankRequest(
                event.user_id, market=event.market, top_k=1, policy="softmax", seed=seed, log=True
            )
            response = rank_candidates(service, request)
            served[event.user_id, response.decision_id] = response
            rating_fields = {
                "decision_id": int(response.decision_id, 16),
                "timestamp": get_current_time() - 10**10,
            }
            record_rating(
                service,
                event.user_id,
                response.options[0].item_id,
                rng.choice([None, 2, 4, 5]),
                **rating_fields,
            )
            if seed % 7 == 0:
                service.choice_buffer.flush_choices()
                service.refresh_population()
            if seed == 200 and is_periodic:
                update_popularity(service, service.get_shared_state(), service.get_shared_state().get_model())
        assert len({response.model.version for response in served.values()}) == 1 + is_periodic
        export_store(service, tmp_path / "first")
        restored.get_shared_state()
        restore_export(restored, tmp_path / "first")
        export_store(restored, tmp_path / "second")
        assert read_model_file(tmp_path / "second/models/default.json") == model_file
    assert_replay_matches(tmp_path / "second", SimpleNamespace(responses=served, stale_decisions=set()), 1e-5)
    result = estimate_value(tmp_path / "second", model_file)
    assert result.effective_sample_size > result.rated / 2 > 100
    low, high = result.estimates["snips"].gain_interval
    if is_periodic:  # the file has the popularity of the first version only
        assert low < 0 < high
    else:  # the target is exactly the logging policy
        np.testing.assert_allclose([low, high], 0, atol=1e-6)


def test_replay_command_reports_decisions_that_differ(tmp_path):
    with open_service(tmp_path / "store") as service:
        TrafficGenerator(service, 1).run_steps(30)
        export_store(service, tmp_path / "out")
    summary = json.loads(run_command("replay", tmp_path / "out", "--json", "-o", tmp_path / "rows.csv"))
    assert (summary["differ"], summary["history_changed"]) == (0, 2)
    assert len(pd.read_csv(tmp_path / "rows.csv")) == summary["decisions"] == summary["agree"] + 2

    part_path = tmp_path / "out/store/entries/000000.parquet"
    pd.read_parquet(part_path).assign(rating=1.0).to_parquet(part_path)
    assert " 0 differ" not in run_command("replay", tmp_path / "out", exit_code=1)
    part_path.unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        replay_decisions(tmp_path / "out")


def test_directory_without_an_export_is_rejected(tmp_path):
    with pytest.raises(InputError, match="explorank export"):
        replay_decisions(tmp_path)
