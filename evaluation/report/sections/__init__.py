"""Converts results to sections of the page. Each module matches the analysis module of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from explorank.evaluation.analysis.estimates import Estimate
from explorank.evaluation.report.formatting import Answer, Table, tabulate_estimates
from explorank.evaluation.report.plots import Panel


@dataclass(frozen=True, kw_only=True)
class Section:
    """The presentation of one result. All text is plain, and the template escapes it."""

    answer: Answer
    details: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    tables: Sequence[Table] = ()
    method: str = ""


def present_estimates(result: Any) -> Section:
    """Tabulate the `Estimate` fields of a result dataclass. This is the default section of an analysis."""
    values = {field.name.replace("_", " "): getattr(result, field.name) for field in fields(result)}
    by_level: dict[float, dict[str, Estimate]] = {}
    for name, value in values.items():
        if isinstance(value, Estimate):
            by_level.setdefault(value.level, {})[name] = value
    return Section(
        answer=Answer("The complete result is in the output of --json."),
        tables=[tabulate_estimates("Quantity", estimates) for estimates in by_level.values()],
    )
