"""Orbax checkpoints of the loop, on a timer and when the process is told to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath

from uqflax.engine.devices import greatest
from uqflax.errors import InputError, Stopped

SAVE = 1  # below any signal's number, so that a stop wins among hosts
QUICK_START = 10.0  # seconds; stages that end this early are quicker to repeat than to keep
Arrays = dict[str, Any]
# Orbax numbers its operations with one global, so a load in another thread can wreck a save.
ORBAX_LOCK = threading.Lock()


class Checkpoints:
    """The latest checkpoint of each stage of a fit. All hosts call each method together.

    `begin` is called once the first block runs, before anything is logged or saved. Unless
    `is_resumed`, what the directory holds until then is another run's.
    """

    def __init__(
        self, directory: epath.Path, every: float, is_resumed: bool, begin: Callable[[], None]
    ):
        self.directory, self.every, self.is_resumed, self.begin = (
            directory,
            every,
            is_resumed,
            begin,
        )
        self._start = self._last_save = time.monotonic()
        self._signal = self._agreed_signal = 0  # that this host has had, and that any has had
        self._open: dict[str, Any] = {}

    def is_due(self, stage_ends: bool = False) -> bool:
        self.begin()
        now = time.monotonic()
        is_time = now - self._last_save >= self.every
        is_time |= stage_ends and now - self._start >= QUICK_START
        wish = greatest(self._signal or SAVE * is_time)
        self._agreed_signal = wish if wish > SAVE else 0
        return wish > 0

    def save(self, stage: str, number: int, arrays: Arrays) -> None:
        """Write in the background. If `is_due` met a signal, wait for that and raise `Stopped`."""
        with self._failures():
            checkpointer = self._checkpointer(stage)
            checkpointer.wait()
            if checkpointer.latest is None or checkpointer.latest.step < number:
                with ORBAX_LOCK:
                    checkpointer.save_async(number, arrays, force=True)
        self._last_save = time.monotonic()
        if self._agreed_signal:
            self.close()
            raise Stopped(self._agreed_signal)

    def holds(self, stage: str) -> bool:
        with self._damage(stage):
            is_begun = self.is_resumed and (self.directory / stage).exists()
            return is_begun and self._checkpointer(stage).latest is not None

    def restore(self, stage: str, targets: Arrays) -> Arrays:
        """The stage's latest arrays: placed like a target of that shape, or else on the host."""

        def like(name: str, saved: Any) -> Any:
            is_placed = name in targets and targets[name].shape == tuple(saved.shape)
            return targets[name] if is_placed else np.empty(saved.shape, saved.dtype)

        with self._damage(stage), ORBAX_LOCK:
            checkpointer = self._checkpointer(stage)
            shapes = checkpointer.metadata().metadata
            return checkpointer.load(None, {name: like(name, a) for name, a in shapes.items()})

    def unusable(self, stage: str) -> InputError:
        return InputError(
            f"The checkpoint {self.directory / stage} is damaged, or was made by other code. "
            "If that is still so on a second try, delete it to train that part again."
        )

    def close(self) -> None:
        """Wait for all writes, and raise if one has failed."""
        with self._failures():
            while self._open:
                self._open.popitem()[1].close()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Put SIGTERM and Ctrl-C off until the next checkpoint. A second Ctrl-C acts at once."""

        def note(number: int, _: Any) -> None:
            self._signal = number
            if number == signal.SIGINT:  # SIGTERM often comes twice: to the group, and passed on.
                signal.signal(number, before[number])

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        before: dict[int, Any] = {n: signal.signal(n, note) or signal.SIG_DFL for n in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if late := greatest(self._signal):  # It came after the last look.
            self.close()
            raise Stopped(late)

    def _checkpointer(self, stage: str) -> Any:
        from orbax.checkpoint import v1 as ocp

        if stage not in self._open:
            latest = ocp.training.preservation_policies.LatestN(1)
            self._open[stage] = ocp.training.Checkpointer(
                self.directory / stage, preservation_policy=latest, cleanup_tmp_directories=True
            )
        return self._open[stage]

    @contextlib.contextmanager
    def _damage(self, stage: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
            raise self.unusable(stage) from error

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise OSError(f"Cannot write a checkpoint in {self.directory}: {cause}") from error
