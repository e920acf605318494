"""`report.html`: the verdict, the scores and the pictures on one page."""

from uqflax.report.comparison import ComparisonReport
from uqflax.report.page import Report, render, report_html

__all__ = ["ComparisonReport", "Report", "render", "report_html"]
