# SHIM FILE
# ruff: noqa
from uqflax.plots.style import format_number as number
from uqflax.report.score_tables import SCORE_LABELS as LABELS
