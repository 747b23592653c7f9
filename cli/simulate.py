"""`explorank simulate city`, `explorank simulate bandit` and `explorank recover`."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from explorank.cli import options
from explorank.cli.progress import show_progress

# These repeat the simulator's names, so that `--help` does not import numpy.
POLICY_NAMES = ("gp-ucb", "gp-mean", "thompson", "softmax", "bmt-ucb", "bmt-mean", "random")
REWARD_FUNCTION_NAMES = ("smooth", "linear", "ideal", "rules", "unrelated")

_POSITIVE_INTEGER = click.IntRange(min=1)
_output_option = click.option(
    "-o",
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The output directory.",
)
_seed_option = click.option("--seed", type=click.IntRange(min=0), default=0, help="The random seed.")
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing output files.")


def _parse_strengths(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    parts = (value.partition("=") for value in values)
    return {name: click.FLOAT(strength or "1", parameter, context) or 0.0 for name, _, strength in parts}


def _reject_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists():
            raise click.UsageError(f"{path} exists; choose another --output, or pass --overwrite")


@click.group()
def simulate() -> None:
    """Simulate users who follow a known model."""


@simulate.command()
@_output_option
@click.option("--users", type=_POSITIVE_INTEGER, default=1000, help="The number of users.")
@click.option("--orders", type=click.FloatRange(1, 100), default=8.0, help="The mean orders per user.")
@click.option("--markets", type=_POSITIVE_INTEGER, default=4, help="The number of markets.")
@click.option("--items", type=click.IntRange(min=2), default=100, help="The restaurants per market.")
@click.option("--cuisines", type=click.IntRange(1, 10_000), default=20, help="The number of categories.")
@click.option("--days", type=click.IntRange(1, 36_500), default=60, help="The duration of the log.")
@click.option(
    "--change-every", type=click.IntRange(min=0), default=7, help="Days between item changes; 0 is never."
)
@click.option(
    "--choice-set",
    type=click.IntRange(min=0),
    default=0,
    help="Sample and log this many candidates per order; 0 is the whole market, unlogged.",
)
@click.option("--unrated", type=click.FloatRange(0, 1), default=0.0, help="The fraction of unrated orders.")
@click.option("--model", metavar="NAME|FILE", default="gp-ucb", help="The model that the users follow.")
@click.option("--preset", type=click.Choice(["schulz2019"]), help="Give the named model that paper's values.")
@click.option(
    "--plant",
    metavar="NAME[=STRENGTH]",
    multiple=True,
    callback=_parse_strengths,
    help="Add a known effect on choices or ratings; docs/report.md lists them. Repeatable.",
)
@_seed_option
@click.option(
    "--format", "extension", type=click.Choice(["csv", "parquet"]), default="csv", help="The table format."
)
@_overwrite_option
def city(
    output_directory: Path, model: str, preset: str | None, extension: str, overwrite: bool, **settings: Any
) -> None:
    """Write a food-delivery log: events, items, users, and the model that generated it."""
    from explorank.evaluation.comparison.presets import SCHULZ_MODELS
    from explorank.evaluation.simulation.city import CitySettings, list_city_paths, simulate_city
    from explorank.models.model_file import NAMED_MODELS, read_model_file

    if not overwrite:
        _reject_existing(list_city_paths(output_directory, extension))
    named_models = SCHULZ_MODELS if preset else NAMED_MODELS
    if preset and model not in named_models:
        raise click.UsageError(
            f"with --preset {preset}, --model must be one of {', '.join(named_models)}, got {model!r}"
        )
    model_file = named_models[model] if model in named_models else read_model_file(model)
    result = simulate_city(CitySettings(model=model_file, **settings), show_progress)
    result.write(output_directory, extension)
    click.echo(f"Wrote {len(result.events):,} orders by {len(result.users):,} users to {output_directory}")


@simulate.command()
@_output_option
@click.option(
    "--policy",
    "policy_names",
    type=click.Choice(POLICY_NAMES),
    multiple=True,
    help="A policy to run. Repeatable.  [default: all]",
)
@click.option(
    "--model",
    "model_paths",
    type=options.EXISTING_PATH,
    multiple=True,
    help="A model file to run beside the policies. Repeatable.",
)
@click.option(
    "--model-policy",
    type=click.Choice(["ucb", "softmax", "thompson"]),
    default="ucb",
    help="How a --model selects: its first option, or a sample from its probabilities or its posterior.",
)
@click.option(
    "--taste",
    type=click.Choice(REWARD_FUNCTION_NAMES),
    default="smooth",
    help="How the reward depends on the features.",
)
@click.option("--users", type=click.IntRange(min=2), default=100, help="The number of users.")
@click.option(
    "--rounds", type=click.IntRange(1, 2000), default=50, help="Rounds per user; each shows one item."
)
@click.option("--items", type=click.IntRange(2, 100_000), default=100, help="The items per user.")
@click.option("--features", type=click.IntRange(1, 4096), default=4, help="The features per item.")
@click.option("--noise", type=float, default=0.4, help="The sd of a rating. Rewards have mean 3 and sd 0.6.")
@click.option("--drift", type=float, default=0.0, help="The sd of each reward's change after a round.")
@click.option("--beta", type=float, help="The weight of uncertainty in the UCB.  [default: 1]")
@click.option("--tau", type=float, help="The softmax temperature.  [default: derived]")
@click.option("--length-scale", type=float, help="The kernel's length scale.  [default: derived]")
@_seed_option
@_overwrite_option
def bandit(
    output_directory: Path,
    *,
    policy_names: tuple[str, ...],
    model_paths: tuple[str, ...],
    model_policy: str,
    overwrite: bool,
    **values: Any,
) -> None:
    """Run policies against simulated users, and plot reward and regret."""
    from explorank.cli.printing import print_table
    from explorank.data.logs.writer import write_table
    from explorank.evaluation.simulation import bandit as simulator
    from explorank.models.model_file import read_model_file

    policy_names = policy_names or POLICY_NAMES
    model_values = {
        name: value for name in ("beta", "tau", "length_scale") if (value := values.pop(name)) is not None
    }
    settings = simulator.BanditSettings(**values)
    simulator.validate_bandit_settings(settings, [*policy_names, *[model_policy] * len(model_paths)])
    built_in = simulator.build_agent_factories(settings, **model_values)
    factories = {name: built_in[name] for name in policy_names}
    for path in model_paths:
        file = model_values | read_model_file(path)
        name = f"./{path}" if path in built_in else path
        factories[name] = simulator.build_model_agent_factory(settings, file, model_policy)
    paths = [output_directory / name for name in ("summary.csv", "rounds.csv", "bandit.png")]
    summary_path, rounds_path, plot_path = paths
    if not overwrite:
        _reject_existing(paths)
    output_directory.mkdir(parents=True, exist_ok=True)

    results = simulator.run_bandit(settings, factories, show_progress)
    summary = simulator.summarise_policies(results)
    rounds = simulator.summarise_rounds(results)
    write_table(summary, summary_path)
    write_table(rounds, rounds_path)
    if find_spec("matplotlib"):
        from explorank.evaluation.simulation.bandit_plot import plot_rounds

        plot_rounds(rounds, settings, plot_path)
    else:
        plot_path.unlink(missing_ok=True)  # a plot from an earlier run would not match the tables
        click.echo("For the plot, install the extra `analysis`, or `pip install matplotlib`.", err=True)
    click.echo(f"{settings.users:,} users with {settings.taste} rewards, {settings.rounds:,} rounds each")
    print_table(
        ("policy", "mean reward", "in the last round", "total regret", "± (95%)", "items tried"),
        ([name, *(f"{value:.2f}" for value in row)] for name, *row in summary.itertuples(index=False)),
    )
    click.echo(f"\nWrote {', '.join(path.name for path in paths if path.exists())} to {output_directory}")


@click.command()
@options.add_reader_options
@click.option(
    "--model",
    type=options.EXISTING_PATH,
    help="A model file with the participants' priors and central parameters.",
)
@click.option(
    "--compare",
    "models",
    metavar="NAME|FILE",
    multiple=True,
    help="A model to simulate and to fit. A file's values replace those of --model. Repeatable.  "
    "[default: bmt-mean, bmt-ucb, gp-mean, gp-ucb]",
)
@options.fix_option
@options.free_option
@click.option("--people", type=click.IntRange(min=3), default=100, help="The participants per model.")
@click.option("--choices", type=click.IntRange(3, 500), default=30, help="The choices per participant.")
@options.seed_option
@options.jobs_option
@options.json_option
def recover(
    model: str | None,
    models: tuple[str, ...],
    fix: dict[str, float | None],
    free: list[str],
    jobs: int | None,
    as_json: bool,
    people: int,
    choices: int,
    seed: int,
    **reader_options: Any,
) -> None:
    """Simulate participants on your items, and measure parameter and model recovery."""
    from explorank.cli.fit_output import print_recovery
    from explorank.cli.printing import print_json
    from explorank.data.logs.reader import read_items
    from explorank.evaluation.simulation import recovery
    from explorank.models.model_file import read_model_file

    if reader_options["items"] is None:
        raise click.UsageError("Missing option '--items'.")
    model_file = read_model_file(model) if model else {}
    items = read_items(
        also_features=model_file.get("features", ()), **options.build_reader_arguments(**reader_options)
    )
    result = recovery.recover(
        items,
        model_file,
        models=models,
        fix=fix,
        free=free,
        people=people,
        choices=choices,
        seed=seed,
        workers=options.create_workers(jobs),
    )
    (print_json if as_json else print_recovery)(result)
