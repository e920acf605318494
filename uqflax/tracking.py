"""Logging to Weights & Biases, which can neither stop nor slow a fit.

`WandB` decides what is logged and when, and a thread makes every call to the client.
docs/scaling.md lists the keys, which scripts/wandb_dashboard.py shares.
"""

import contextlib
import dataclasses
import queue
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from uqflax.diagnostics.evaluation import Evaluation, Scores
from uqflax.engine.callbacks import Block, Listener
from uqflax.errors import InputError, UqflaxWarning
from uqflax.files import is_local, resolve
from uqflax.options import Options, option
from uqflax.report.gallery import Picture
from uqflax.report.page import report_for

if TYPE_CHECKING:
    import wandb

    from uqflax.model.model import Model

Row = dict[str, Any]  # what one call logs, by key

STEP, THROUGHPUT = "total_step", "throughput/replica_steps_per_second"
ENSEMBLE, MEMBERS, SCORES, CONFORMAL = "ensemble", "members", "scores", "conformal"
CALIBRATION, VERDICT, PICTURES, TABLES = "calibration", "verdict", "pictures", "tables"
CALIBRATION_SCORES = "calibration_error", "ece", "z_mean", "z_std"

MEMBERS_PER_STAGE, MAX_MEMBERS, MAX_TARGETS = 8, 16, 20  # that get keys of their own
POINTS, GROWTH, QUIET_SECONDS = 200, 0.05, 30  # see `_is_due`
PATIENCE_SECONDS = 30  # for the service to open a run, and again to take the last uploads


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
        self._sender = _Sender(run_id, names | {"name": self.name, "config": config, "dir": folder})
        self._members: set[str] = set()  # those that have curves of their own
        self._sent: Block | None = None
        self._skipped: Block | None = None  # is sent after all if it proves the last of its stage
        self._sent_at, self._has_warned = 0.0, False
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

    def finish(self, model: "Model | None") -> None:
        if self._skipped:
            self._send(self._skipped)
        try:
            if model is not None and self._sender.is_alive():
                temperature = {f"{CALIBRATION}/temperature": float(np.mean(model.temperature))}
                self._sender.rows.put(results(model.evaluation) | temperature)
        except Exception as error:
            self._sender.warning = f"The results are not logged to W&B: {error!r}."
        finally:
            self._sender.close(exit_code=int(model is None))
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


def curves(block: Block, members: set[str]) -> Row:
    """The ensemble's values in one block, and those of the named members."""
    row: Row = {STEP: int(block.total_step), "stage": int(block.stage)}
    row[THROUGHPUT] = float(block.replica_steps_per_second)
    row[f"{ENSEMBLE}/active"] = len(block.names)
    shown = {i: _slug(name) for i, name in enumerate(block.names) if name in members}
    for key, given in block.values.items():
        values = np.asarray(given, float)
        finite = values[np.isfinite(values)]
        finite = finite if finite.size else np.array([np.nan])
        for end, value in {"": finite.mean(), "_min": finite.min(), "_max": finite.max()}.items():
            row[f"{ENSEMBLE}/{key}{end}"] = float(value)
        row |= {f"{MEMBERS}/{key}/{name}": float(values[i]) for i, name in shown.items()}
    return row


def results(evaluation: Evaluation) -> Row:
    """Numbers, sentences, pictures, and tables as lists of rows."""
    metrics, verdict = evaluation.metrics, evaluation.verdict
    targets = metrics.get("targets", {})
    row = _score_keys(metrics)
    for name in list(targets)[:MAX_TARGETS] if len(targets) > 1 else ():
        row |= {f"{key}/{_slug(name)}": value for key, value in _score_keys(targets[name]).items()}
    row[f"{VERDICT}/passed"] = int(verdict.status == "pass")
    row[f"{VERDICT}/failed_checks"] = sum(check.failed for check in verdict.checks)
    for part in (VERDICT, "convergence", "loo"):
        row |= {f"{part}/{key}": value for key, value in _scalars(metrics.get(part, {})).items()}
    tables = {
        "scores": [{"target": name, **_scalars(scores)} for name, scores in targets.items()],
        "conformal": [
            {"target": name, "level": float(level), **_scalars(at_level)}
            for name, scores in targets.items()
            for level, at_level in scores["levels"].items()
        ],
        "checks": metrics["verdict"]["checks"],
    }
    row |= {f"{TABLES}/{name}": rows for name, rows in tables.items() if rows}
    return row | (_picture_keys(evaluation) if evaluation.saved_report is None else {})


def _score_keys(scores: Scores) -> Row:
    row = {
        f"{CALIBRATION if key.removesuffix('_se') in CALIBRATION_SCORES else SCORES}/{key}": value
        for key, value in _numbers(scores).items()
    }
    for level, at_level in scores.get("levels", {}).items():
        percent = _slug(f"{100 * float(level):g}")  # To W&B, a dot in a key means nesting.
        row |= {f"{CONFORMAL}/{key}_{percent}": value for key, value in _numbers(at_level).items()}
    return row


def _picture_keys(evaluation: Evaluation) -> Row:
    found = {}
    for section in report_for(evaluation).sections:
        target = section.target if len(evaluation.targets) > 1 else None
        for i, row in enumerate(section.rows):
            for picture in row.pictures:
                parts = [row.heading if i else "", picture.title, target]  # Rows share titles.
                found["/".join([PICTURES, *(_slug(p).lower() for p in parts if p)])] = picture
    return found


def _scalars(values: Scores) -> Row:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    return {key: value for key, value in plain.items() if isinstance(value, int | float | str)}


def _numbers(scores: Scores) -> Row:
    """The scalars less the worst class's label, which may look like a score."""
    return {key: value for key, value in _scalars(scores).items() if key != "worst_class"}


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


class _Sender(threading.Thread):
    """Makes every call to wandb, so that one that hangs or raises never reaches the training."""

    def __init__(self, run_id: str, init_arguments: dict[str, Any]) -> None:
        super().__init__(name="uqflax-wandb", daemon=True)
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()  # None ends them
        self.warning = ""  # for the main thread to give
        self._run_id, self._init_arguments, self._exit_code = run_id, init_arguments, 1
        self._received: list[Row | None] = []

    def close(self, exit_code: int) -> None:
        """Let the run end after the rows so far, and wait for that, but not for ever."""
        self._exit_code = exit_code
        self.rows.put(None)
        if self.is_alive():
            self.join(3 * PATIENCE_SECONDS)
        if self.is_alive():
            self.warning = "W&B does not answer, so its copy of this run may be incomplete."

    def run(self) -> None:
        """Log as the user's settings say, and if that fails, offline from the first row."""
        cause = ""
        # A run that failed to open or close can keep its id locked in wandb's own process.
        for is_fallback, suffix in [(False, ""), (True, ""), (True, "-offline")]:
            try:
                run = self._open(self._run_id + suffix, "offline" if is_fallback else None)
                if is_fallback:
                    sync = f"wandb sync --id {self._run_id} {Path(run.dir).parent}"
                    self.warning = f"Logging to W&B offline ({cause}). To upload, run: {sync}"
                self._log_all(run)
                return
            except Exception as error:
                cause = cause or " ".join(str(error).split()) or repr(error)
        self.warning = f"Logging to W&B failed ({cause}). The fit is not affected."

    def _open(self, run_id: str, mode: Literal["offline"] | None) -> "wandb.Run":
        import wandb

        given = wandb.setup().settings
        is_online = (mode or given.mode) not in ("offline", "dryrun", "disabled")
        # `login` says no while the user has a run open, but that run's key is in the settings.
        has_key = given.api_key or given.identity_token_file
        if is_online and not (has_key or wandb.login(prompt=False, verify=False)):
            raise PermissionError("no API key: run `wandb login`, or set WANDB_API_KEY")
        settings = wandb.Settings(
            console="off",  # Capturing it would record every redraw of the progress bar.
            silent=True,
            init_timeout=PATIENCE_SECONDS,
            finish_timeout=PATIENCE_SECONDS,
            finish_timeout_raises=True,
        )
        return wandb.init(
            id=run_id,
            settings=settings,
            mode=mode,
            reinit="create_new",  # This leaves `wandb.run`, and any run of the user's, as they are.
            resume="allow" if is_online else None,
            **self._init_arguments,
        )

    def _log_all(self, run: "wandb.Run") -> None:
        try:
            run.define_metric("*", step_metric=STEP)
            step = run.step
            with tempfile.TemporaryDirectory() as folder:
                for row in self._all_rows():
                    # W&B drops a row whose step goes back, as a resumed fit's does.
                    step = max(step, row.get(STEP, 0))
                    media = {key: _as_media(value, folder) for key, value in row.items()}
                    run.log(media, step=step, commit=True)
                    step += 1
        except Exception:
            with contextlib.suppress(Exception):
                run.finish(exit_code=1)
            raise
        run.finish(exit_code=self._exit_code)

    def _all_rows(self) -> Iterator[Row]:
        """Every row until the end, starting with those that a failed run has already received."""
        yield from filter(None, self._received)
        while None not in self._received[-1:]:
            self._received.append(row := self.rows.get())
            if row:
                yield row


def _as_media(value: Any, folder: str) -> Any:
    """A picture or a list of rows as wandb's own type, and anything else as it is."""
    import wandb

    if isinstance(value, Picture):
        file = Path(folder, f"{id(value)}.png")  # wandb would encode an image in memory again.
        file.write_bytes(value.png)
        return wandb.Image(str(file), caption=value.description)
    if isinstance(value, list):
        columns = list(dict.fromkeys(key for row in value for key in row))
        return wandb.Table(columns, [[row.get(column) for column in columns] for row in value])
    return value
