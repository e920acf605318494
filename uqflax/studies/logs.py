"""A study's fits train together, but a listener hears of each run as a fit of its own."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from uqflax.engine.callbacks import Block, Listener, show_scores
from uqflax.engine.hosts import is_first_host
from uqflax.engine.loop import Runtime
from uqflax.errors import InputError
from uqflax.files import resolve
from uqflax.model.model import Model
from uqflax.model.store import new_run_id

MOST_LIVE = 16  # runs that are open at once. The others hear their blocks when they finish.


class LoggedRun(NamedTuple):
    name: str  # its own within the study
    config: dict[str, Any]  # JSON


class StudyLog(Listener):
    """Gives each run's blocks and results to the listeners, on the first host alone.

    A listener with the fields `group` and `name`, as W&B's has, is copied for each run and hears
    it live. Any other hears one whole run after another. A run's id comes from the work directory
    and the `LoggedRun`, so it is the same when a study is resumed or repeated.
    """

    def __init__(self, listeners: Sequence[Listener], workdir: str | None, kind: str) -> None:
        """`kind`, such as "sweep", begins the name of the group where there is no `workdir`."""
        if os.environ.get("WANDB_SWEEP_ID") and any(map(_has_groups, listeners)):
            raise InputError(
                f"A W&B agent gives its command one run, but {kind} logs many. "
                "Have the agent run fit, or leave out wandb_project."
            )
        self._listeners, self._workdir = listeners if is_first_host() else [], workdir
        self._study = str(resolve(workdir)) if workdir else f"{kind}-{new_run_id()[:8]}"
        self._group = resolve(workdir).name if workdir else self._study
        self._tasks: dict[str, tuple[str, str]] = {}  # by prefix: its run, and its prefix in that
        self._told: dict[str, list[Callable[[Sequence[Listener]], None]]] = {}  # by run
        self._live: dict[str, list[Listener]] = {}  # by run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for listeners in self._live.values():  # These runs failed or were stopped.
            for listener in listeners:
                listener.finish(None)

    def named(self, name: str) -> list[Listener]:
        """The listeners for a run of this name."""
        return [
            dataclasses.replace(each, group=each.group or self._group, name=name)
            if _has_groups(each)
            else each
            for each in list[Any](self._listeners)
        ]

    def watching(self, runtime: Runtime, runs: Sequence[LoggedRun]) -> Runtime:
        """The runtime for one batch that shares a program, given the run of each task in turn."""
        self._tasks, names = {}, [run.name for run in runs]
        for task, run in enumerate(runs if self._listeners else ()):
            self._tasks[_prefix(task)] = run.name, _prefix(names[:task].count(run.name))
            if run.name not in self._told and len(self._live) < MOST_LIVE:
                self._live[run.name] = self._start(run, filter(_has_groups, self.named(run.name)))
            self._told.setdefault(run.name, [])
        return dataclasses.replace(runtime, listeners=[self] if self._listeners else [])

    def block(self, block: Block) -> None:
        by_run: dict[str, dict[str, int]] = {}
        for i, name in enumerate(block.names):
            task, slash, member = name.rpartition("/")
            if task + slash in self._tasks:  # and not a copy that fills the batch
                run, prefix = self._tasks[task + slash]
                by_run.setdefault(run, {})[prefix + member] = i
        for run, members in by_run.items():
            values = {k: np.asarray(v)[list(members.values())] for k, v in block.values.items()}
            own = block._replace(names=list(members), values=values)
            self._tell(run, functools.partial(_show_block, block=own))

    def scores(self, block: Block, scores: dict[str, float]) -> None:
        """Of each run's first task alone, since other folds would make one curve of several."""
        task, slash, _ = block.names[0].rpartition("/")
        run, prefix = self._tasks.get(task + slash, ("", None))
        if prefix == "":
            own = block._replace(names=[name.rpartition("/")[2] for name in block.names])
            self._tell(run, functools.partial(show_scores, block=own, scores=scores))

    def end(self, run: LoggedRun, model: Model | None, scores: Any = None) -> None:
        """End a run, whether it was trained just now or earlier. It failed if `model` is None.

        `scores`, its rows of a comparison's `by_seed`, go to listeners with a method `results`.
        """
        told, live = self._told.pop(run.name, ()), self._live.pop(run.name, [])
        waiting = [each for each in self.named(run.name) if not (live and _has_groups(each))]
        for listener in self._start(run, waiting):
            for tell in told:
                tell([listener])
        for listener in [*live, *waiting]:
            if model is not None and scores is not None and hasattr(listener, "results"):
                listener.results(scores)
            listener.finish(model)

    def summarise(self, report: Any, config: dict[str, Any]) -> None:
        """One more run, with a `ComparisonReport`. Its id stays as the study grows."""
        for listener in self.named("summary"):
            if hasattr(listener, "results"):
                listener.start(self._id_of(LoggedRun("summary", {})), config, self._workdir)
                listener.results(report)
                listener.finish(None)

    def _tell(self, run: str, tell: Callable[[Sequence[Listener]], None]) -> None:
        """Now for the listeners that are live, and at the run's end for the others."""
        tell(self._live.get(run, ()))
        self._told[run].append(tell)

    def _start(self, run: LoggedRun, listeners: Iterable[Listener]) -> list[Listener]:
        for listener in (started := list(listeners)):
            listener.start(self._id_of(run), run.config, self._workdir)
        return started

    def _id_of(self, run: LoggedRun) -> str:
        text = json.dumps([self._study, *run], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def _show_block(listeners: Sequence[Listener], block: Block) -> None:
    for listener in listeners:
        listener.block(block)


def _has_groups(listener: Listener) -> bool:
    return dataclasses.is_dataclass(type(listener)) and {"group", "name"} <= vars(listener).keys()


def _prefix(task: int) -> str:
    """Of the names of a task's replicas in a `Block`."""
    return f"task {task}/" if task else ""
