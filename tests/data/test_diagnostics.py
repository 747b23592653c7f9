import pickle
from dataclasses import dataclass

from explorank.data.diagnostics import CountedDiagnostic, Diagnostic, merge_warnings, render_warnings


class NoTimestamps(Diagnostic):
    def __str__(self):
        return "No timestamps."


class NoRatings(Diagnostic):
    def __str__(self):
        return "No ratings."


@dataclass(frozen=True)
class MissingRows(CountedDiagnostic):
    table: str

    def __str__(self):
        return f"{self.count} rows are not in {self.table}."


def test_a_list_of_warnings_prints_as_text():
    warnings = [NoTimestamps(), MissingRows(2, "items")]
    assert render_warnings(warnings) == ["No timestamps.", "2 rows are not in items."]
    assert str(warnings) == str(render_warnings(warnings))


def test_merging_sums_counts_and_keeps_first_occurrence_order():
    first = [MissingRows(2, "items"), NoTimestamps()]
    second = [NoRatings(), NoTimestamps(), MissingRows(1, "users"), MissingRows(1000, "items")]
    merged = merge_warnings(pickle.loads(pickle.dumps(first + second)))
    assert merged == [MissingRows(1002, "items"), NoTimestamps(), NoRatings(), MissingRows(1, "users")]
