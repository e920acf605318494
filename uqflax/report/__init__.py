"""`report.html`: the verdict, the scores and the pictures on one page."""

from uqflax.report.comparison import ComparisonReport
from uqflax.report.page import ComparisonTable, Report, render, report_html

__all__ = ["ComparisonReport", "ComparisonTable", "Report", "render", "report_html"]
