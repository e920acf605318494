"""What a fit tells the outside while it runs: callbacks, the local log and the progress bar."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from etils import epath
from rich import progress as bars
from rich.console import Console

from uqflax.engine.hosts import is_first_host
from uqflax.errors import storage_errors

if TYPE_CHECKING:
    from flax import nnx

    from uqflax.engine.task import Task

LOGGED_REPLICAS = 64  # history.csv has them all.
REWRITE_EVERY = 60.0  # seconds, where the log cannot be appended to
Progress = Callable[[str, int, int], None]  # takes the activity, the work done and the work in all


class Block(NamedTuple):
    """One block of steps that all replicas of a stage have finished, as a `Listener` gets it."""

    activity: str  # such as "Training" or "Sampling"
    stage: int  # counts a fit's runs of the loop, from 0
    step: int  # steps done in this stage
    steps: int  # the most that it will take
    total_step: int  # steps done in all stages; a resumed fit repeats those after its checkpoint
    replica_steps_per_second: float
    names: list[str]  # of the replicas that were active, such as "3", or "task 2/3" in a batch
    values: dict[str, np.ndarray]  # (len(names),) arrays, such as "training_loss"


class Listener:
    """A callback for `fit(log=...)`. Override any of its methods. Only the first host calls it."""

    networks_every: int = 1  # steps between calls of `networks`, which come at the ends of blocks

    def start(self, run_id: str, config: dict[str, Any], workdir: str | None) -> None:
        """Before any training. A resumed fit has the id that it first had; `config` is JSON."""

    def block(self, block: Block) -> None:
        """Called between blocks, while the devices work on the next, so it should be quick."""

    def networks(self, block: Block, networks: "list[nnx.Module]") -> None:
        """After `block`, with a copy of the network of each of `block.names` at `block.step`.

        The devices wait for this call, which is made only if it is overridden. Their outputs are
        the members', also for sngp or a prior function.
        """

    def scores(self, block: Block, scores: dict[str, float]) -> None:
        """With `score_every`: those of one fit's members at `block.step`, as in "test/nll"."""

    def finish(self, model: Any) -> None:
        """With the `Model`, once it is saved; or with None if the fit failed or was stopped."""


class Scorer(Listener):
    """Scores each task every `networks_every` steps. As a watcher, it is called on all hosts."""

    def score(self, task: "Task", weights: Any) -> dict[str, float]:
        """From the (members, ...) `Weights` on the host. The listeners get what it returns."""
        raise NotImplementedError


def watching(listeners: Sequence[Listener], before: int, done: int) -> list[Listener]:
    """The listeners that want the networks after the steps from `before` to `done`."""
    return [
        each
        for each in listeners
        if isinstance(each, Scorer) or _overrides(each, "networks")
        if before // each.networks_every < done // each.networks_every
    ]


def _overrides(listener: Listener, method: str) -> bool:
    return getattr(type(listener), method, None) not in (None, getattr(Listener, method))


def show_scores(listeners: Sequence[Listener], block: Block, scores: dict[str, float]) -> None:
    for listener in listeners:
        if scores and _overrides(listener, "scores"):
            listener.scores(block, scores | {"members": len(block.names)})


def show_networks(
    listeners: Sequence[Listener], block: Block, task: "Task", weights: Any, active: np.ndarray
) -> None:
    """Of (replicas, ...) `Weights` on the host."""
    recipe, own = task.recipe, jax.tree.map(lambda array: array[active], weights)
    for listener in listeners:
        listener.networks(block, recipe.method.modules(recipe, own, jax.random.key(task.seed)))


class LocalLog(Listener):
    """`log.jsonl`: one JSON object a block or a fit's scores, with null for what is not finite."""

    def __init__(self, path: epath.Path, appends: bool = True):
        """A bucket cannot append: asked to, it silently drops what the file held."""
        self.path, self.appends, self._last_write = path, appends, time.monotonic()
        self._lines: list[str] = []

    def block(self, block: Block) -> None:
        values = {
            name: [v if math.isfinite(v) else None for v in array[:LOGGED_REPLICAS].tolist()]
            for name, array in block.values.items()
        }
        self._add(block, values=values)

    def scores(self, block: Block, scores: dict[str, float]) -> None:
        self._add(block, scores={n: v if math.isfinite(v) else None for n, v in scores.items()})

    def _add(self, block: Block, **fields: Any) -> None:
        line = block._asdict() | {"names": block.names[:LOGGED_REPLICAS], **fields}
        self._lines.append(json.dumps(line) + "\n")
        if self.appends or time.monotonic() - self._last_write > REWRITE_EVERY:
            with contextlib.suppress(*storage_errors()):  # Training goes on, and the lines wait.
                self.flush()

    def finish(self, model: Any) -> None:
        with contextlib.suppress(*storage_errors()):  # It must not hide why the fit stopped.
            self.flush()

    def flush(self) -> None:
        if not self._lines:
            return
        self._last_write = time.monotonic()
        earlier = "" if self.appends or not self.path.exists() else self.path.read_text()
        with self.path.open("a" if self.appends else "w") as file:
            file.write(earlier + "".join(self._lines))
        self._lines = []


@contextlib.contextmanager
def progress_bar(show: bool) -> Iterator[Progress]:
    """A bar with the time left, on standard error. It draws only in a terminal or a notebook."""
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
