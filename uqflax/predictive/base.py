# SHIM FILE
# ruff: noqa
