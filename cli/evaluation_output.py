"""Prints the result of `evaluate`."""

from statistics import median
from typing import TYPE_CHECKING

import click

from explorank.cli.printing import (
    format_interval,
    format_number,
    print_alternatives,
    print_features,
    print_rating_range,
    print_table,
    print_warnings,
)

if TYPE_CHECKING:
    from explorank.evaluation.comparison.results import (
        Evaluation,
        Interval,
        ModelResult,
        RandomEffects,
        Score,
        TimeSplitSummary,
    )

_UNSCORED_LABELS = {
    "training": "used for training",
    "not_selected": "other later events",
    "first": "first of a user or episode",
    "forced": "forced",
    "other_type": "not of the target type, or following a click",
    "no_choice_set": "with no choice set",
    "not_among_options": "not among the candidates",
    "repeat": "repeats",
    "only_option": "with no other candidate",
}
_EXCLUSION_LABELS = {
    "history": "every item that the user has chosen",
    "basket": "the items that the user has chosen at the same timestamp",
}
_RANKING_LABELS = {"ndcg_10": "NDCG@10", "hit_rate_10": "hit rate@10", "mrr": "MRR", "coverage": "coverage"}
_CHOICE_HEADER = ("pseudo-R²", "95% interval", "log-likelihood", "top 1", "top 10")


def print_evaluation(result: Evaluation) -> None:
    """Print a summary of the log, the metrics, the paired differences and any groups."""
    click.echo(
        f"Scored {result.choices:,} choices of {result.scored_users:,} users, out of {result.users:,}."
    )
    unscored = (f"{count:,} {_UNSCORED_LABELS[reason]}" for reason, count in result.unscored.items() if count)
    click.echo(f"Not scored: {', '.join(unscored)}.")
    print_alternatives(result.alternatives)
    print_features(result.features)
    print_rating_range(result.rating_range)
    if result.time_split:
        _print_ranking_metrics(result, result.time_split)
    else:
        _print_choice_metrics(result)
        _print_choice_details(result)
    print_warnings(result.notes)


def _print_choice_details(result: Evaluation) -> None:
    print_table(
        [
            "model",
            "rating\nRMSE",
            "explore\nlog loss",
            "explore\ncalibration error",
        ],
        (
            [
                model.name,
                format_number(model.rating_rmse, ".4g"),
                format_number(model.explore_log_loss),
                format_number(model.explore_calibration_error),
            ]
            for model in result.models
        ),
    )
    if fitted := [model for model in result.models if model.parameters]:
        names = dict.fromkeys(name for model in reversed(fitted) for name in model.parameters[0])
        print_table(
            ["median over folds", *(model.name for model in fitted)],
            ([name, *(_format_fold_median(model, name) for model in fitted)] for name in names),
        )
    if len(result.models) > 1:
        print_table(
            ["best model", "against", "pseudo-R² ahead", "95% interval, paired"],
            (
                [pair.model, pair.other, format_number(pair.difference), format_interval(pair.interval)]
                for pair in result.differences
                if pair.model == result.differences[0].model
            ),
            left=2,
        )
    if result.random_effects:
        _print_random_effects(result.random_effects)
    if result.by:
        print_table(
            [result.by, "model", "users", "choices", *_CHOICE_HEADER],
            (
                [group.value, score.name, f"{group.users:,}", f"{group.choices:,}", *_format_score(score)]
                for group in result.groups
                for score in group.models
            ),
            left=2,
        )


def _print_random_effects(result: RandomEffects) -> None:
    print_table(
        ["random effects", "share\nof users", "protected exceedance\nprobability", "variational,\nas in SPM"],
        (
            [
                model.name,
                f"{model.frequency:.2f}",
                f"{model.protected_exceedance_probability:.2f}",
                f"{model.variational_protected_exceedance_probability:.2f}",
            ]
            for model in result.models
        ),
    )
    click.echo(f"{result.users:,} users; probability that all shares are equal: {result.omnibus_risk:.3f}.")


def _print_ranking_metrics(result: Evaluation, split: TimeSplitSummary) -> None:
    if split.exclusion in _EXCLUSION_LABELS:
        misses = (
            f"; {split.excluded_choices:,} such choices count as misses" if split.excluded_choices else ""
        )
        click.echo(f"Excluded: {_EXCLUSION_LABELS[split.exclusion]}{misses}.")
    click.echo(f"Ranked by {split.order_by}. ± is half the width of a 95% interval, clustered by user.")
    labels = {**_RANKING_LABELS, "pseudo_r2": "pseudo-R²"}
    if result.models[0].liked_ndcg_10 is not None:
        labels["liked_ndcg_10"] = f"NDCG@10,\nrating ≥ {split.liked_threshold:g}"

    def format_metrics(score: Score) -> list[str]:
        return [_format_estimate(getattr(score, name), score.intervals.get(name)) for name in labels]

    print_table(
        ["model", *labels.values(), "scored"],
        ([model.name, *format_metrics(model), _format_holdout_status(model)] for model in result.models),
    )
    if result.differences:
        print_table(
            ["best pseudo-R²", "against", "NDCG@10 ahead, paired", "pseudo-R² ahead, paired"],
            (
                [
                    pair.model,
                    pair.other,
                    _format_estimate(pair.ndcg_10_difference, pair.ndcg_10_interval),
                    _format_estimate(pair.difference, pair.interval),
                ]
                for pair in result.differences
                if pair.model == result.differences[0].model
            ),
            left=2,
        )
    if result.by:
        print_table(
            [result.by, "model", "users", "choices", *labels.values()],
            (
                [group.value, score.name, f"{group.users:,}", f"{group.choices:,}", *format_metrics(score)]
                for group in result.groups
                for score in group.models
            ),
            left=2,
        )


def _print_choice_metrics(result: Evaluation) -> None:
    extra_columns = {"random\nchoices": "random_control"} if result.alternatives == "average" else {}
    has_per_user_fit = any(model.fit == "per-user" for model in result.models)
    if has_per_user_fit:
        extra_columns["mean over\nusers"] = "mean_user_pseudo_r2"
    rows = []
    for model in result.models:
        pseudo_r2, *other_cells = _format_score(model)
        extra_cells = [format_number(getattr(model, name)) for name in extra_columns.values()]
        status = _format_holdout_status(model)
        if has_per_user_fit and model.fit == "pooled":
            status += ", pooled"
        rows.append([model.name, pseudo_r2, *extra_cells, *other_cells, status])
    print_table(["model", _CHOICE_HEADER[0], *extra_columns, *_CHOICE_HEADER[1:], "scored"], rows)


def _format_score(score: Score) -> list[str]:
    return [
        format_number(score.pseudo_r2, "z.6f"),
        format_interval(score.interval),
        f"{score.log_likelihood:.4f}",
        f"{score.top_1:.1%}",
        f"{score.top_10:.1%}",
    ]


def _format_holdout_status(model: ModelResult) -> str:
    if model.held_out is False:
        return "IN SAMPLE"
    return "as written" if model.fit == "none" else "held out"


def _format_fold_median(model: ModelResult, parameter: str) -> str:
    values = [fold[parameter] for fold in model.parameters if parameter in fold]
    return f"{median(values):.3g}" if values else ""


def _format_estimate(value: float | None, interval: Interval | None) -> str:
    margin = "" if interval is None else f" ±{(interval[1] - interval[0]) / 2:.3f}"
    return format_number(value, "z.3f") + margin
