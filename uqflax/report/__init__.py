"""`report.html`: the verdict, the scores and the pictures on one page."""

from uqflax.report.page import ComparisonTable, Report, render, report_html

__all__ = ["ComparisonTable", "Report", "render", "report_html"]
