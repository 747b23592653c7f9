"""The trainer's Prometheus metrics. They come from the store, so every instance reports the same values."""

from collections.abc import Iterator

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from explorank.service.engine.service import Service
from explorank.service.engine.training import get_training_status, read_training_state
from explorank.service.errors import UnavailableError

_STATES = ("idle", "running", "failed", "disabled")
_OUTCOMES = ("promoted", "rejected", "skipped", "interrupted", "failed")


class TrainingCollector(Collector):
    """Yields nothing while the store is unavailable, so that the other metrics are still reported."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        try:
            status = get_training_status(self._service)
            outcome_counts = read_training_state(self._service.get_shared_state()).outcome_counts
        except UnavailableError:
            return
        states = GaugeMetricFamily("explorank_training_state", "1 for the current state.", labels=["state"])
        for state in _STATES:
            states.add_metric([state], state == status.state)
        runs = CounterMetricFamily("explorank_training_runs", "Finished training runs.", labels=["outcome"])
        for outcome in _OUTCOMES:
            runs.add_metric([outcome], outcome_counts.get(outcome, 0))
        yield from (states, runs)

        run = next((run for run in status.runs if run.holdout), None)
        if not (run and run.holdout and run.finished_at):
            return
        for name, description, value in (
            ("finished_timestamp_seconds", "Finish time", run.finished_at.timestamp()),
            ("duration_seconds", "Duration", (run.finished_at - run.started_at).total_seconds()),
            ("events", "Event count", run.event_count),
        ):
            yield GaugeMetricFamily(
                f"explorank_training_{name}", f"{description} of the last complete run.", value
            )
        scores = GaugeMetricFamily(
            "explorank_training_holdout",
            "Holdout metrics of the last complete run.",
            labels=["model", "metric"],
        )
        models = {
            "challenger": run.holdout.challenger,
            "serving": run.holdout.serving,
            **(run.baselines or {}),
        }
        for model, metrics in models.items():
            for metric, score in asdict(metrics).items():
                scores.add_metric([model, metric], score)
        yield scores
