"""`explorank train`."""

import signal
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from explorank.cli.store_options import add_store_options, open_service, target_event_option

if TYPE_CHECKING:
    from explorank.service.engine.service import Service
    from explorank.service.responses import TrainingRun


@click.command()
@click.option(
    "--once/--continuous",
    default=True,
    help="Execute one run and exit, or keep training as the log grows and on POST /v1/training.",
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Train on all of the store's events on this Dask cluster."
)
@target_event_option
@add_store_options
def train(once: bool, scheduler: str | None, target_event: str | None, **store_options: Any) -> None:
    """Train the model `auto` on the service's store, and promote it if it is better.

    The service may be running. `explorank serve` does this itself, unless it has --no-train.
    """
    import logging

    from explorank.data.records import TARGET_EVENT_DOCUMENT
    from explorank.data.signals import validate_target_event
    from explorank.service.log_format import JsonFormatter
    from explorank.service.trainer.supervisor import Trainer

    validate_target_event(target_event)
    if scheduler is not None:
        from explorank.service.trainer.cluster import validate_cluster

        validate_cluster(scheduler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(int(once)))  # stops the run, and releases the lease
    with open_service(store_options) as service:
        if target_event is not None and (service.store.get_head()[0] or not once):
            service.get_shared_state().publish_value(TARGET_EVENT_DOCUMENT, target_event)
        if once:
            _print_run(_execute_one_run(service, scheduler))
        else:
            handler = logging.StreamHandler()
            handler.setFormatter(JsonFormatter())
            logging.basicConfig(level=logging.INFO, handlers=[handler])
            Trainer(service, scheduler=scheduler).run_forever()


def _execute_one_run(service: Service, scheduler: str | None) -> TrainingRun:
    """Request a run and wait for it. It is executed here, unless the deployment has an active trainer.

    With `scheduler`, only an active trainer that also has a cluster executes it.
    """
    from explorank.models.errors import InputError
    from explorank.service.engine.training import get_training_status, read_training_state, request_training
    from explorank.service.trainer.supervisor import POLL_SECONDS, Trainer

    if not service.store.get_head()[0]:
        raise InputError("the store is empty; check --redis-url or --data-dir")
    with closing(Trainer(service, is_scheduled=False, scheduler=scheduler)) as trainer:
        trainer.renew_leases()
        if trainer.is_taking_over:
            click.echo("Waiting for the deployment's trainer to become idle…", err=True)
        while trainer.is_taking_over:
            time.sleep(POLL_SECONDS)
            trainer.renew_leases()
        earlier_numbers = {run.number for run in get_training_status(service).runs}
        request_training(service)
        click.echo("Training…", err=True)
        while True:
            trainer.supervise_runs()
            for run in read_training_state(service.get_shared_state()).runs:
                if run.finished_at and run.number not in earlier_numbers:
                    return run
            time.sleep(POLL_SECONDS)


def _print_run(run: TrainingRun) -> None:
    from explorank.models.errors import ExplorankError

    if run.outcome in ("failed", "interrupted"):
        raise ExplorankError(f"training run {run.number} did not complete: {run.reason}")
    if holdout := run.holdout:
        click.echo(f"{run.event_count:,} events; scored on {holdout.choice_count:,} of the latest choices.\n")
        click.echo(f"{'model':<20}{'NDCG@10':>9}{'hit rate':>10}{'pseudo-R²':>11}")
        models = {"challenger": holdout.challenger, "serving": holdout.serving, **(run.baselines or {})}
        for name, metrics in models.items():
            click.echo(
                f"{name:<20}{metrics.ndcg_10:9.3f}{metrics.hit_rate_10:10.3f}{metrics.pseudo_r2:11.3f}"
            )
        click.echo()
    if run.outcome == "promoted":
        click.echo(f"The challenger is now version {run.model_version} of the model auto.")
    else:
        click.echo(f"Run {run.number} was {run.outcome}: {run.reason}.")
