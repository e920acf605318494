"""A progress bar with the time left, on standard error."""

import contextlib
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from uqflax.engine.devices import is_first_host
from uqflax.engine.runtime import Progress


@contextlib.contextmanager
def progress_bar(show: bool = True) -> Iterator[Progress]:
    """Give a callback for the loop. It draws only in a terminal or a notebook."""
    console = Console(stderr=True)
    if not (show and is_first_host() and (console.is_terminal or console.is_jupyter)):
        yield lambda *_: None
        return
    columns = "{task.description}", bars.BarColumn(), bars.TaskProgressColumn(), "at most"
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), "left", console=console, transient=True
    ) as bar:
        line = bar.add_task("Starting", total=None)

        def report(activity: str, done: int, total: int) -> None:
            if done == 0 or bar.tasks[0].completed == 0:  # A resumed fit jumps ahead.
                bar.reset(line, completed=done)
            bar.update(line, description=activity, completed=done, total=total)

        yield report
