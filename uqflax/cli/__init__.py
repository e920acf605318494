"""The command line. `main` picks a command, `flags` parses its options, and its file runs it.

A command's module has a docstring, which is its `--help`; `FLAGS`, which lists its flags under the
headings of `--helpfull`; and `main(values)`, which returns the status of its verdict if it has one.
"""
