"""When to log what to W&B."""

import dataclasses
import re
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from uqflax.engine.callbacks import Block, Listener
from uqflax.errors import InputError, UqflaxWarning
from uqflax.files import is_local, resolve
from uqflax.options import Options, option
from uqflax.report.comparison import ComparisonReport
from uqflax.tracking.keys import LABEL, curves, last_row, scores_so_far
from uqflax.tracking.sender import Sender

if TYPE_CHECKING:
    from uqflax.model.model import Model

MEMBERS_PER_STAGE, MAX_MEMBERS = 8, 16  # that get keys of their own
POINTS, GROWTH, QUIET_SECONDS = 200, 0.05, 30  # see `_is_due`


class Tracking(Options):
    """Where to log, besides the work directory."""

    wandb_project: str | None = option(None, "Log to this Weights & Biases project.")
    wandb_entity: str | None = option(None, "The W&B user or team that owns the project.")
    wandb_group: str | None = option(None, "The W&B group, for runs that belong together.")
    wandb_name: str | None = option(None, "The name that W&B shows for this run.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if re.search(r"[/\\#?%:]", self.wandb_project or ""):
            raise InputError("wandb_project cannot hold / \\ # ? % or :. A team is wandb_entity.")

    def listeners(self) -> list[Listener]:
        if not self.wandb_project:
            return []
        return [WandB(self.wandb_project, self.wandb_entity, self.wandb_group, self.wandb_name)]


@dataclasses.dataclass(eq=False)
class WandB(Listener):
    """Logs each fit that it is given to as one W&B run. A failure of W&B is only a warning."""

    project: str
    entity: str | None = None
    group: str | None = None
    name: str | None = None

    def start(self, run_id: str, config: dict[str, Any], workdir: str | None) -> None:
        folder = Path(resolve(workdir)) if workdir and is_local(resolve(workdir)) else None
        names = {"project": self.project, "entity": self.entity, "group": self.group}
        config = {LABEL: config.get("method", self.name)} | config
        self._sender = Sender(run_id, names | {"name": self.name, "config": config, "dir": folder})
        self._members: set[str] = set()  # those that have curves of their own
        self._sent: Block | None = None
        self._skipped: Block | None = None  # is sent after all if it proves the last of its stage
        self._sent_at, self._has_warned = 0.0, False
        self._results: pd.DataFrame | ComparisonReport | None = None
        try:
            import wandb  # noqa: F401  # Here, so that a missing client is a warning at once.

            self._sender.start()
        except Exception as error:
            self._sender.warning = f"Nothing is logged to W&B: {error!r}."
        self._warn_once()

    def block(self, block: Block) -> None:
        if self._skipped and self._skipped.stage != block.stage:
            self._send(self._skipped)
        self._skipped = block
        if self._is_due(block):
            self._send(block)
        self._warn_once()

    def scores(self, block: Block, scores: dict[str, float]) -> None:
        if self._skipped:
            self._send(self._skipped)
        if self._sender.is_alive():
            self._sender.rows.put(scores_so_far(block, scores))

    def results(self, results: pd.DataFrame | ComparisonReport) -> None:
        """In a comparison, what to log in place of a model's: one seed's scores, or the whole."""
        self._results = results

    def finish(self, model: "Model | None") -> None:
        if self._skipped:
            self._send(self._skipped)
        has_failed = model is None and self._results is None
        try:
            if not has_failed and self._sender.is_alive():
                self._sender.rows.put(last_row(model, self._results))
        except Exception as error:
            self._sender.warning = f"The results are not logged to W&B: {error!r}."
        finally:
            self._sender.close(exit_code=int(has_failed))
        self._warn_once()

    def _is_due(self, block: Block) -> bool:
        """About POINTS a stage, and more early on, since it may stop long before its last step."""
        sent = self._sent
        if sent is None or sent.stage != block.stage or block.values.keys() - sent.values.keys():
            return True
        gap = min(block.steps / POINTS, GROWTH * sent.step)
        return block.step - sent.step >= gap or time.monotonic() - self._sent_at > QUIET_SECONDS

    def _send(self, block: Block) -> None:
        if self._sent is None or self._sent.stage != block.stage:
            new = [name for name in block.names[:MEMBERS_PER_STAGE] if name not in self._members]
            self._members.update(new[: MAX_MEMBERS - len(self._members)])
        self._sent, self._skipped, self._sent_at = block, None, time.monotonic()
        if self._sender.is_alive():
            self._sender.rows.put(curves(block, self._members))

    def _warn_once(self) -> None:
        if self._sender.warning and not self._has_warned:
            self._has_warned = True
            warnings.warn(self._sender.warning, UqflaxWarning, stacklevel=3)
