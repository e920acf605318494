"""The entry point: picks the command, and turns errors into one line and an exit status.

It imports nothing slow until a command is to run, so that `--help` answers at once.
"""

import ast
import atexit
import contextlib
import difflib
import functools
import gc
import importlib
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from uqflax.errors import FitError, InputError, Stopped, UqflaxWarning, storage_errors

COMMANDS = {
    "fit": "Fit and calibrate a model, and judge it on held-out rows.",
    "predict": "Write predictions with error bars for new rows.",
    "evaluate": "Score a saved model on rows whose targets are known.",
    "recalibrate": "Calibrate a saved model again, on new rows.",
    "compare": "Run a study: methods and seeds, on clean, shifted and unfamiliar data.",
    "sweep": "Search over settings, and save the best model.",
    "enough": "Find how many members suffice, and whether more data would help.",
    "suggest": "Choose the inputs worth simulating next.",
    "sensitivity": "Find which inputs matter, and how each target responds to them.",
    "infer": "Find the inputs that gave observed outputs, as a posterior.",
    "export": "Write a model as one ONNX file, to run without JAX.",
    "check": "Judge anyone's error bars, class probabilities or chains.",
    "sbc": "Test a Bayesian method by simulation-based calibration.",
}
# Run from within someone else's work directory, these must find none of its modules unasked.
LOADING_COMMANDS = {
    "predict",
    "evaluate",
    "recalibrate",
    "suggest",
    "sensitivity",
    "infer",
    "export",
}
HELP_FLAGS = {"--help", "-help", "-h"}
DONE, FAILED, BAD_INPUT, FAILED_VERDICT, INTERRUPTED = 0, 1, 2, 3, 130  # exit statuses
PATIENCE = 20.0  # seconds that a host which has failed waits for the others to end too


def run() -> NoReturn:
    """Run as a program. The process is ours, so it may set JAX up."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in COMMANDS and not HELP_FLAGS & set(arguments):
        gc.set_threshold(100_000)  # Imports and tracing make many objects, and little garbage.
        atexit.register(gc.freeze)  # or Python would search them all once more as it ends
        from uqflax.tables.memory import reserve_no_memory

        reserve_no_memory()
        from uqflax.engine.compile_cache import use_compile_cache
        from uqflax.engine.mesh import use_all_cores

        use_all_cores()
        use_compile_cache()
        if arguments[0] not in LOADING_COMMANDS:
            sys.path.append("")  # finds a network or likelihood in the working directory
            # A job's log then shows its devices while it trains.
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        _log_jax_alone()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = FAILED
    try:
        sys.exit(status := main(arguments))
    finally:
        jax = sys.modules.get("jax")
        if status not in (DONE, FAILED_VERDICT) and jax and jax.distributed.is_initialized():
            # JAX's exit waits five minutes for the other hosts, which may be waiting for this one.
            timer = threading.Timer(PATIENCE, os._exit, [status])
            timer.daemon = True
            timer.start()


def main(arguments: Sequence[str]) -> int:
    """Run one command line, less the program's name, and give its exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UqflaxWarning)
        warnings.showwarning = functools.partial(_show_warning, set())
        try:
            return _dispatch(arguments) or DONE
        except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
            return FAILED
        except (InputError, FitError, OSError) as error:
            print(f"uqflax: {error}", file=sys.stderr)
            return BAD_INPUT if isinstance(error, InputError) else FAILED
        except storage_errors() as error:
            print(f"uqflax: The bucket failed: {error}. Run the command again.", file=sys.stderr)
            return FAILED
        except MemoryError as error:
            print(f"uqflax: Out of memory. {error}", file=sys.stderr)
            return FAILED
        except Stopped as stop:
            print("uqflax: Stopped at a checkpoint. The same command resumes.", file=sys.stderr)
            return stop.status
        except KeyboardInterrupt:
            print("uqflax: Interrupted.", file=sys.stderr)
            return INTERRUPTED


def _dispatch(arguments: Sequence[str]) -> int | None:
    name, *rest = arguments or ["--help"]
    if name in (*HELP_FLAGS, "help"):
        return print(_overview())
    if name == "--version":
        return print(importlib.import_module("importlib.metadata").version("uqflax"))
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {near[0]}?" if near else f"Start with one of {', '.join(COMMANDS)}."
        raise InputError(f"{name!r} is no command. {advice}")
    if HELP_FLAGS & set(rest) and "--helpfull" not in rest:
        return print(f"{_usage(name)}\n\nuqflax {name} --helpfull lists every flag.")
    from uqflax.cli import flags

    command = importlib.import_module(f"uqflax.cli.{name}")
    if "--helpfull" in rest:
        examples, _, _ = _usage(name).rpartition("\n\n")  # The usual flags come last.
        return print(f"{examples}\n{flags.full_help(command.FLAGS)}")
    values = flags.parse(name, rest, command.FLAGS)
    is_strict = flags.build(flags.Common, values).strict
    with _among_hosts(values):
        return FAILED_VERDICT if command.main(values) == "fail" and is_strict else DONE


@contextlib.contextmanager
def _among_hosts(values: dict[str, Any]) -> Iterator[None]:
    """Join any other hosts. All would print the same, so the rest show only their errors."""
    from uqflax.cli.flags import build
    from uqflax.engine.hosts import Hosts, is_first_host, join_hosts

    with contextlib.ExitStack() as stack:
        if (hosts := build(Hosts, values)) != Hosts():
            join_hosts(hosts.coordinator, hosts.processes, hosts.process)
            if not is_first_host():
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                warnings.simplefilter("ignore", UqflaxWarning)
        yield


def _log_jax_alone() -> None:
    """JAX logs its fall-back to the CPU. Orbax logs pages about errors that we put in one line."""
    handler = logging.StreamHandler()
    handler.addFilter(logging.Filter("jax"))
    logging.basicConfig(handlers=[handler], format="JAX: %(message)s")


def _overview() -> str:
    listed = "\n".join(f"  {command:13}{purpose}" for command, purpose in COMMANDS.items())
    return (
        "uqflax puts error bars on neural networks.\n\nUsage: uqflax COMMAND --flag=value ...\n\n"
        f"{listed}\n\nuqflax COMMAND --help lists a command's flags."
    )


def _usage(name: str) -> str:
    """The command's docstring, from its source: to import it would load JAX, Flax and pandas."""
    source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)) or ""


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Show each once: Python forgets what it has shown whenever a library touches the filters."""
    if (text := str(message)) not in shown:
        shown.add(text)
        print(f"Warning: {text}", file=sys.stderr)
