"""The sections of S15 to S17."""

from explorank.evaluation.analysis.markets import (
    MAX_UNITS,
    SPLIT_COUNT,
    SPLIT_SIZE,
    CausalDirections,
    MarketCorrelation,
)
from explorank.evaluation.report import plots
from explorank.evaluation.report.formatting import (
    SOME_EVIDENCE_P,
    Answer,
    Table,
    describe_sign,
    format_correlation,
    format_list,
    format_p_value,
    state_finding,
    tabulate_estimates,
)
from explorank.evaluation.report.sections import Section

# Display names of the variables, whose own names are part of the JSON format.
_LABELS = {"share explored": "share of novel choices", "rating of first tries": "rating of novel choices"}


def present_environment(result: MarketCorrelation) -> Section:
    """Present S15."""
    answer = state_finding(
        result.r.p,
        effect=f"users explore {describe_sign(result.r, 'more', 'less')} in markets whose items are rated "
        f"higher ({format_correlation(result.r.value)})",
        no_effect="a market's mean rating is not clearly associated with its share of novel choices",
    )
    panel = plots.plot_scatter(
        "Exploration by market",
        list(zip(result.x, result.y, strict=True)),
        x_label="mean rating of the market's items",
        y_label="share of novel choices",
        fit_line=True,
        percent=True,
    )
    return _build_section(result, answer=answer, panel=panel)


def present_predictability(result: MarketCorrelation) -> Section:
    """Present S16."""
    answer = state_finding(
        result.r.p,
        effect=f"novel choices are rated {describe_sign(result.r)} in markets where features predict ratings "
        f"well ({format_correlation(result.r.value)})",
        no_effect="a market's predictability is not clearly associated with the ratings of novel choices",
    )
    panel = plots.plot_scatter(
        "Ratings of novel choices by market",
        list(zip(result.x, result.y, strict=True)),
        x_label="predictability of ratings (r)",
        y_label="rating of novel choices",
        fit_line=True,
    )
    definition = (
        " Predictability is the correlation of predicted and observed ratings for a linear model trained on "
        f"{SPLIT_SIZE} choices and tested on {SPLIT_SIZE} others, averaged over {SPLIT_COUNT} random splits."
    )
    return _build_section(result, answer=answer, panel=panel, definition=definition)


def present_causal_direction(result: CausalDirections) -> Section:
    """Present S17."""
    favoured = []
    forward_tests = []
    backward_tests = []
    rows = []
    for link in result.links.values():
        cause, effect = (_LABELS.get(name, name) for name in (link.cause, link.effect))
        arrows = {"forward": f"{cause} → {effect}", "backward": f"{effect} → {cause}"}
        if link.favours in arrows:
            favoured.append(f"“{arrows[link.favours]}”")
        forward_tests.append((arrows["forward"], cause, link.forward))
        backward_tests.append((arrows["backward"], effect, link.backward))
        p_values = map(format_p_value, (link.forward.p, link.backward.p))
        rows.append([arrows["forward"], f"{link.units:,}", *p_values, link.favours])
    answer = Answer("The data do not favour a direction for any association that could be tested.", "none")
    if favoured:
        answer = Answer(
            f"The data are more consistent with {format_list(favoured)} than with the reverse.", "some"
        )
    return Section(
        answer=answer,
        details=[
            "In the causal direction, the distribution of the residuals should not depend on the predictor. "
            "The test assumes that there is no confounder, so it suggests a direction but cannot prove one."
        ],
        panels=[
            plots.plot_scatter(
                title,
                list(zip(test.x, test.residuals, strict=True)),
                x_label=f"{predictor} (SD)",
                y_label="residual (SD)",
            )
            for title, predictor, test in forward_tests + backward_tests
        ],
        tables=[Table(["Hypothesis", "Markets or users", "p, forward", "p, backward", "Favours"], rows)],
        method="Additive-noise test: a spline is fitted in each direction, and HSIC tests whether its "
        f"residuals are independent of its predictor, on at most {MAX_UNITS} random markets or users. A "
        "direction is favoured if independence is rejected at 5% only in the opposite direction.",
    )


def _build_section(
    result: MarketCorrelation, *, answer: Answer, panel: plots.Panel, definition: str = ""
) -> Section:
    detail = "There are too few markets to control for their other differences."
    if partial := result.partial:
        finding = "an association" if partial.p < SOME_EVIDENCE_P else "no clear association"
        detail = (
            f"Controlling for {format_list(result.given or ['no covariates'])}, there is {finding} "
            f"({format_correlation(partial.value)})."
        )
    return Section(
        answer=answer,
        details=[detail],
        panels=[panel],
        tables=[tabulate_estimates("Correlation over markets", {"unadjusted": result.r, "partial": partial})],
        method=f"Pearson's r over {len(result.markets)} markets, with Fisher's z interval.{definition}",
    )
