"""The section of the model comparison."""

from explorank.evaluation.analysis.estimates import Estimate
from explorank.evaluation.analysis.prediction import ModelComparison
from explorank.evaluation.comparison.results import Evaluation, ModelResult
from explorank.evaluation.report import plots
from explorank.evaluation.report.formatting import (
    CLEAR_EVIDENCE_P,
    MISSING,
    Answer,
    Table,
    describe_alternatives,
    format_fixed,
    format_interval,
    format_number,
    format_percent,
)
from explorank.evaluation.report.sections import Section

_DESCRIPTIONS = {
    "random": "chooses uniformly at random",
    "bias": "predicts ratings only",
    "popularity": "favours items that other users choose",
    "nearest-to-last": "favours items near the last choice",
    "bmt-mean": "learns each item independently",
    "bmt-ucb": "learns each item and has an uncertainty bonus",
    "gp-mean": "generalises to similar items",
    "gp-ucb": "generalises and has an uncertainty bonus",
    "learned": "combines posteriors, past behaviour and popularity",
}
_MIN_BIN_CHOICES = 30
_MIN_VISIBLE_R2 = 5e-4  # the smallest pseudo-R² that is not 0 at three decimals


def present_model_comparison(result: ModelComparison) -> Section:
    """Present the models, best first, and their calibration."""
    evaluation = result.evaluation
    models = sorted(evaluation.models, key=lambda model: -model.pseudo_r2)
    intervals = {
        model.name: (model.pseudo_r2, *(model.interval or (model.pseudo_r2, model.pseudo_r2)))
        for model in models
    }
    accuracy = plots.plot_intervals(
        "Predictive accuracy", intervals, x_label="pseudo-R² (0 is random, 1 is perfect)", reference=0
    )
    calibration = _plot_calibration(result, models)
    details = _compare_components(evaluation)
    if calibration:
        details.append("A model is well calibrated if its line follows the dashed diagonal.")
    header = ["Model", "Pseudo-R²", "95% interval", "Top 1", "Top 10", "Rating error", "Calibration error"]
    sample = f"{evaluation.users:,} users"
    if evaluation.users < result.all_users:
        sample = f"a random sample of {sample}, out of {result.all_users:,}"
    return Section(
        answer=_state_best_model(evaluation, models),
        details=[*details, *map(str, evaluation.notes)],
        panels=[accuracy, *calibration],
        tables=[Table(header, [_format_row(model) for model in models])],
        method=f"{evaluation.choices:,} choices of {sample}, each predicted from earlier events only and "
        f"scored against {describe_alternatives(evaluation.alternatives)}. Named models are cross-validated "
        f"over users ({evaluation.folds} folds). Intervals are from a bootstrap over users. Top 1 and top 10 "
        "are the rates at which the chosen item has at least that rank. Rating error is the root mean square "
        "error, and calibration error is the mean difference between the predicted and the observed share of "
        "novel choices.",
    )


def _state_best_model(evaluation: Evaluation, models: list[ModelResult]) -> Answer:
    best = models[0]
    if best.interval is None or best.interval[0] < _MIN_VISIBLE_R2:
        return Answer("No model predicts the next choice clearly better than random guessing.", "none")
    description = f", which {_DESCRIPTIONS[best.name]}," if best.name in _DESCRIPTIONS else ""
    is_tied = len(models) > 1 and not _is_better(evaluation, best.name, models[1].name)
    superlative = " best," if len(models) > 1 and not is_tied else ""
    text = (
        f"The model “{best.name}”{description} predicts the next choice{superlative} with a pseudo-R² of "
        f"{format_fixed(best.pseudo_r2, 3)}{' in sample' if best.held_out is False else ''}. "
        f"Its top-ranked item is the chosen one {format_percent(best.top_1)} of the time"
    )
    if isinstance(evaluation.alternatives, int) or evaluation.alternatives == "average":
        text += f" when the choice is scored against {describe_alternatives(evaluation.alternatives)}"
    for model in models:
        if model.name == "random":
            text += f", versus {format_percent(model.top_1)} for random guessing"
    text += f". “{models[1].name}” is about as accurate." if is_tied else "."
    p = Estimate.from_standard_error(best.pseudo_r2, (best.pseudo_r2 - best.interval[0]) / 1.96).p
    return Answer(text, "clear" if p < CLEAR_EVIDENCE_P else "some")


def _compare_components(evaluation: Evaluation) -> list[str]:
    """Return a paragraph, if any applies, on the gains from generalisation and the uncertainty bonus."""
    names = {model.name for model in evaluation.models}
    sentences = []
    for full, reduced, component in (
        ("gp-mean", "bmt-mean", "Generalisation between similar items"),
        ("gp-ucb", "gp-mean", "The uncertainty bonus"),
    ):
        if {full, reduced} <= names:
            scores = " versus ".join(format_fixed(evaluation[name].pseudo_r2, 3) for name in (full, reduced))
            verb = "improves" if _is_better(evaluation, full, reduced) else "does not clearly improve"
            sentences.append(f"{component} {verb} the prediction ({full} versus {reduced}: {scores}).")
    if {"gp-ucb", "gp-mean"} <= names and not _is_better(evaluation, "gp-ucb", "gp-mean"):
        sentences.append(
            "That does not show that users ignore uncertainty: with a high prior mean, gp-mean also favours "
            "untried items."
        )
    return [" ".join(sentences)] if sentences else []


def _is_better(evaluation: Evaluation, model: str, other: str) -> bool:
    """Return whether the paired difference is visible at three decimals and its interval is above 0."""
    return any(
        pair.interval and pair.interval[0] > 0 and pair.difference > _MIN_VISIBLE_R2
        for pair in evaluation.differences
        if (pair.model, pair.other) == (model, other)
    )


def _plot_calibration(result: ModelComparison, models: list[ModelResult]) -> list[plots.Panel]:
    """Plot the best model and the two UCB models. Nearly constant rating predictions are omitted."""
    exploration = {}
    ratings = {}
    for model in (model for model in models if model is models[0] or model.name in ("gp-ucb", "bmt-ucb")):
        bins = [bin_ for bin_ in model.explore_calibration if bin_.choices >= _MIN_BIN_CHOICES]
        if bins and result.repeats:
            exploration[model.name] = [(bin_.predicted, bin_.observed) for bin_ in bins]
        if (curve := result.rating_calibration.get(model.name)) and len(curve.x) > 1:
            ratings[model.name] = [(x, mean.value) for x, mean in zip(curve.x, curve.means, strict=True)]
    ranges = {name: points[-1][0] - points[0][0] for name, points in ratings.items()}
    ratings = {name: points for name, points in ratings.items() if ranges[name] > max(ranges.values()) / 10}
    panels = []
    if exploration:
        panels.append(
            plots.plot_calibration(
                "Calibration of the probability of a novel choice",
                exploration,
                x_label="predicted probability",
                y_label="observed frequency",
                percent=True,
            )
        )
    if ratings:
        panels.append(
            plots.plot_calibration(
                "Calibration of ratings", ratings, x_label="predicted rating", y_label="mean observed rating"
            )
        )
    return panels


def _format_row(model: ModelResult) -> list[str]:
    name = f"{model.name}: {_DESCRIPTIONS[model.name]}" if model.name in _DESCRIPTIONS else model.name
    return [
        f"{name} (in sample)" if model.held_out is False else name,
        format_fixed(model.pseudo_r2, 3),
        MISSING if model.interval is None else format_interval(*model.interval),
        f"{model.top_1:.1%}",
        f"{model.top_10:.1%}",
        format_number(model.rating_rmse),
        f"{model.explore_calibration_error:.1%}",
    ]
