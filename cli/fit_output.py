"""Prints fitted parameters: the results of `fit` and `recover`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from explorank.cli.printing import (
    format_interval,
    format_number,
    print_alternatives,
    print_features,
    print_rating_range,
    print_table,
    print_warnings,
    replace_unprintable,
)

if TYPE_CHECKING:
    import pandas as pd

    from explorank.evaluation.simulation.recovery import Recovery
    from explorank.training.fit import Fit
    from explorank.training.hierarchical import HierarchicalFit

_PARAMETERS = ("length_scale", "beta", "tau")
_SEARCHED_NAMES = {"exploration_bonus": "beta", "noise_ratio": "noise_variance"}


def print_fit(fit: Fit, output: Path) -> None:
    """Print the fitted parameters and the in-sample metrics."""
    names = _PARAMETERS if fit.model.has_length_scale else ("beta", "tau")
    parameters = ", ".join(f"{name} {getattr(fit.model, name):.4g}" for name in names)
    click.echo(f"Wrote {output}: {'the learned model' if fit.model.learned else parameters}.")
    if fit.estimates:
        print_table(
            ["parameter", "estimate", "standard error", "95% interval"],
            (
                [
                    name,
                    f"{estimate.value:z.4g}",
                    format_number(estimate.standard_error, ".3g") or "not identified",
                    format_interval(estimate.interval, "z.4g"),
                ]
                for name, estimate in fit.estimates.items()
            ),
        )
        click.echo()
    if learned := fit.model.learned:
        _print_coefficients(learned)
    print_alternatives(fit.alternatives)
    print_features(fit.model.features)
    print_rating_range(fit.rating_range)
    click.echo(
        f"In sample, on {fit.choices:,} choices: log-likelihood {fit.log_likelihood:.2f}, "
        f"pseudo-R² {format_number(fit.pseudo_r2)}."
    )
    print_warnings(fit.notes)


def _print_coefficients(learned: Mapping[str, Any]) -> None:
    print_table(
        ["term", "meaning", "log-odds per", "estimate", "standard error"],
        (
            [
                *(row[key] for key in ("term", "description", "unit")),
                *(format_number(row[key], "z.3f") for key in ("estimate", "standard_error")),
            ]
            for row in learned["coefficients"]
        ),
        left=3,
    )
    unit_count = len(learned["hidden"]["output_weights"]) if "hidden" in learned else 0
    click.echo(
        "\nThese are the logit's weights for an average user, with standard errors clustered by user.\n"
        f"The model adds to them: contexts {len(learned['contexts']) - 1}, hidden units {unit_count}, "
        f"latent classes {len(learned['type_weights']) - 1}."
    )


def print_user_fits(table: pd.DataFrame, output: Path) -> None:
    """Print the quartiles of each parameter over the users."""
    fitted = table[table["choices"] > 0]
    click.echo(f"Wrote {output}: fits of {len(fitted):,} users, out of {len(table):,}.")
    print_alternatives(table.attrs["alternatives"])
    print_rating_range(table.attrs["rating_range"])
    click.echo(f"In sample, their mean pseudo-R² is {format_number(fitted['pseudo_r2'].mean())}.")
    print_table(
        ["parameter", "lower quartile", "median", "upper quartile", "at a bound"],
        (
            [
                name,
                *(f"{value:.4g}" for value in fitted[name].quantile([0.25, 0.5, 0.75])),
                f"{fitted['at_bound'].str.contains(_SEARCHED_NAMES.get(name, name)).sum():,}",
            ]
            for name in fitted.columns
            if f"{name}_low" in fitted and fitted[name].notna().any()
        ),
    )
    if (fitted["exploration_bonus_low"] < fitted["exploration_bonus_high"]).any():
        explorer_count = (fitted["exploration_bonus_low"] > 0).sum()
        click.echo(f"\nThe interval of exploration_bonus is above 0 for {explorer_count:,} users.")
    print_warnings(table.attrs["notes"])


def print_population(fit: HierarchicalFit) -> None:
    """Print each parameter's mean and spread over users, and then the effects of the covariates."""
    click.echo(f"Fitted a population to {fit.choices:,} choices of {fit.users:,} users.")
    print_alternatives(fit.alternatives)
    population_rows = []
    effect_rows = []
    for name, parameter in fit.parameters.items():
        population_rows.append([name, parameter.scale])
        for estimate in (parameter.mean, parameter.spread):
            population_rows[-1] += [f"{estimate.value:z.3g}", format_interval(estimate.interval, "z.3g")]
        label = name if parameter.scale == "linear" else f"{parameter.scale} {name}"
        for term, effect in parameter.effects.items():
            interval = format_interval(effect.interval, "z.3g")
            cells = f"{effect.value:z.3g}", f"{effect.standard_error:.3g}", interval, f"{effect.p:.2g}"
            effect_rows.append([label, term, *cells])
    header = ["parameter", "scale", "mean", "95% interval", "sd on that scale", "95% interval"]
    print_table(header, population_rows, left=2)
    if effect_rows:
        header = ["outcome", "covariate", "effect", "standard error", "95% interval", "p"]
        print_table(header, effect_rows, left=2)
        click.echo(f"\nThe {len(effect_rows)} p-values are not corrected for multiple tests.")
    for name, level in fit.reference_levels.items():
        click.echo(replace_unprintable(f"Contrasts of {name} are against {level}."))
    print_warnings(fit.notes)


def print_recovery(result: Recovery) -> None:
    """Print the parameter recovery, then the confusion matrix of the models."""
    click.echo(
        f"{result.people:,} simulated users of each model made {result.choices} choices "
        f"among {result.items:,} items."
    )
    print_table(
        [
            "model",
            "parameter",
            "rank correlation\nwith true value",
            "typical\nerror factor",
            "coverage of\n95% intervals",
        ],
        (
            [
                row.model,
                row.parameter,
                f"{row.correlation:z.2f}",
                f"{row.typical_error:.3g}",
                f"{row.coverage:.0%}",
            ]
            for row in result.parameters
        ),
        left=2,
    )
    print_table(
        ["simulated from", *(f"best BIC:\n{name}" for name in result.confusion)],
        ([name, *(f"{rate:.0%}" for rate in row.values())] for name, row in result.confusion.items()),
    )
    print_warnings(result.notes)
