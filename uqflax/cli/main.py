"""The entry point: picks the command, and turns errors into one line and an exit status."""

import atexit
import difflib
import functools
import gc
import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from uqflax.cli import help, status
from uqflax.cli.help import COMMANDS
from uqflax.errors import FitError, InputError, Stopped, UqflaxWarning

HELP = {"--help", "-help", "-h"}
# Run from within someone else's work directory, these must find none of its modules unasked.
LOADING = {"predict", "evaluate", "recalibrate", "suggest"}


def run() -> NoReturn:
    """Run as a program. The process is ours, so it may set JAX up."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in COMMANDS and not HELP & set(arguments):
        gc.set_threshold(100_000)  # Imports and tracing make many objects, and little garbage.
        atexit.register(gc.freeze)  # or Python would search them all once more as it ends
        from uqflax.engine.compile_cache import use_compile_cache
        from uqflax.engine.devices import use_all_cores

        use_all_cores()
        use_compile_cache()
        if arguments[0] not in LOADING:
            sys.path.append("")  # finds a network or likelihood in the working directory
        logging.disable(logging.ERROR)  # Orbax logs pages about an error that we put in one line.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(arguments))


def main(arguments: Sequence[str]) -> int:
    """Run one command line, less the program's name, and give its exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UqflaxWarning)
        warnings.showwarning = functools.partial(_show_warning, set())
        try:
            return _dispatch(arguments) or status.DONE
        except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
            return status.FAILED
        except (InputError, FitError, OSError) as error:
            print(f"uqflax: {error}", file=sys.stderr)
            return status.of_error(error)
        except Stopped as stop:
            print("uqflax: Stopped at a checkpoint. The same command resumes.", file=sys.stderr)
            return stop.status
        except KeyboardInterrupt:
            print("uqflax: Interrupted.", file=sys.stderr)
            return status.INTERRUPTED


def _dispatch(arguments: Sequence[str]) -> int | None:
    name, *rest = arguments or ["--help"]
    if name in (*HELP, "help"):
        return print(help.overview())
    if name == "--version":
        return print(importlib.import_module("importlib.metadata").version("uqflax"))
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {near[0]}?" if near else f"Start with one of {', '.join(COMMANDS)}."
        raise InputError(f"{name!r} is no command. {advice}")
    if "--helpfull" in rest:
        return print(help.derived(name, full=True))
    if HELP & set(rest):
        return print(help.stored(name))
    from uqflax.cli.flags import parse

    command = importlib.import_module(f"uqflax.cli.{name}")
    return command.main(parse(name, rest, command))


def _show_warning(shown: set[str], message: Any, *_: Any, **__: Any) -> None:
    """Each once: Python forgets what it has shown whenever a library touches the filters."""
    if (text := str(message)) not in shown:
        shown.add(text)
        print(f"Warning: {text}", file=sys.stderr)
