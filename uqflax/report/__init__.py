"""`report.html`: the verdict, the scores and the pictures on one page."""

from uqflax.report.page import Report, render, report_html

__all__ = ["Report", "render", "report_html"]
