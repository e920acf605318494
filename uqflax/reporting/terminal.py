# SHIM FILE
# ruff: noqa
from uqflax.cli import printing


def print_fit(model):
    printing.print_fit(model.evaluation)


def print_results(model):
    printing.print_results(model.evaluation)
