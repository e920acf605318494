# SHIM FILE
# ruff: noqa
# type: ignore
tag = lambda name, text, **_: text
table = lambda head, body: (head, body)
bullets = list
