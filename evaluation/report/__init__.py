"""Runs the analyses and renders them as one HTML file. The package requires the extra `analysis`."""

from explorank.evaluation.report.build import Outcome, Report, build_report
from explorank.evaluation.report.page import render

__all__ = ["Outcome", "Report", "build_report", "render"]
