"""The command `explorank fit`."""

from pathlib import Path
from typing import Any

import click

from explorank.cli import options as shared
from explorank.cli.options import add_log_options


@click.command()
@add_log_options
@click.option(
    "-o",
    "--output",
    type=shared.OUTPUT_PATH,
    help="The model file to write; with --per-user the table of parameters; with --hierarchical, JSON.",
)
@click.option(
    "--model",
    metavar="NAME|FILE",
    help="A file keeps the values that it gives, except length_scale, beta and tau.  "
    "[default: learned, or gp-ucb with --per-user, --hierarchical, --fix or --free]",
)
@click.option("--per-user", is_flag=True, help="Write each user's own parameters, as CSV or .parquet.")
@click.option("--hierarchical", is_flag=True, help="Estimate the parameters' means and spreads over users.")
@click.option(
    "--covariates",
    metavar="A,B",
    multiple=True,
    callback=shared.split_names,
    help="Columns of --users whose effects on the parameters are estimated. Requires --hierarchical.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Requires --hierarchical.")
@click.option(
    "--preset",
    type=click.Choice(["gong2024"]),
    help="Use that paper's priors and bounds. Requires --per-user.",
)
@shared.fix_option
@shared.free_option
@shared.users_option
@shared.target_event_option
@shared.shrink_option
@shared.alternatives_option
@shared.seed_option
@shared.jobs_option
@shared.scheduler_option
def fit(
    output: Path | None,
    model: str | None,
    per_user: bool,
    hierarchical: bool,
    covariates: list[str] | None,
    as_json: bool,
    preset: str | None,
    fix: dict[str, float | None],
    free: list[str],
    shrink: bool,
    alternatives: str | None,
    seed: int,
    jobs: int | None,
    **log_options: Any,
) -> None:
    """Fit a model to a log, and write a model file that the service can load."""
    from explorank.cli.fit_output import print_fit, print_population, print_user_fits
    from explorank.cli.printing import encode_json, print_features
    from explorank.data.logs.event_log import EventLog
    from explorank.data.logs.writer import write_model_file, write_table
    from explorank.evaluation import fit_hierarchical, fit_model, fit_users
    from explorank.training.registry import list_model_features

    for flag, is_invalid, requirement in (
        ("--shrink", shrink and not per_user, "requires --per-user"),
        ("--preset", preset and not per_user, "requires --per-user"),
        ("--covariates", covariates and not hierarchical, "requires --hierarchical"),
        ("--json", as_json and not hierarchical, "requires --hierarchical"),
        ("--hierarchical", hierarchical and per_user, "excludes --per-user, whose counterpart is --shrink"),
        ("--hierarchical", hierarchical and log_options["scheduler"], "excludes --scheduler"),
        ("-o / --output", output is None and not hierarchical, "is required without --hierarchical"),
    ):
        if is_invalid:
            raise click.UsageError(f"{flag} {requirement}")
    has_default_model = model is None
    if model is None:
        model = "gp-ucb" if per_user or hierarchical or fix or free else "learned"
    shared.validate_output_path(output, [log_options[name] for name in ("events", "items", "users")])
    fit_options: dict[str, Any] = {
        "fix": fix,
        "free": free,
        "alternatives": alternatives,
        "seed": seed,
        "workers": shared.create_workers(jobs),
    }
    with shared.open_local_or_distributed_log(
        also_features=list_model_features([model]), **log_options
    ) as log:
        if isinstance(log, EventLog) and (per_user or hierarchical):
            if not as_json:
                print_features(log.items.feature_names)
            if has_default_model and not log.items.feature_names:
                model = "bmt-ucb"
                click.echo("Fitting bmt-ucb, because gp-ucb requires features.", err=as_json)
        if hierarchical:
            assert isinstance(log, EventLog)
            population = fit_hierarchical(log, model, covariates=covariates or (), **fit_options)
            document = encode_json(population.to_json())
            if output:
                output.write_bytes(document + b"\n")
            if as_json:
                click.echo(document)
            else:
                print_population(population)
            return
        assert output is not None
        if per_user:
            table = fit_users(log, model, preset=preset, shrink=shrink, **fit_options)
            write_table(table, output)
            print_user_fits(table, output)
        else:
            fitted = fit_model(log, model, **fit_options)
            write_model_file(fitted.model.to_file(), output)
            print_fit(fitted, output)
