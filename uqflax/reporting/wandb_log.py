"""Weights & Biases. docs/logging.md lists the keys, which scripts/wandb_dashboard.py shares."""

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
from typing import Any

import numpy as np

from uqflax.engine.listeners import Block, Listener
from uqflax.errors import InputError, UqflaxWarning
from uqflax.files import is_local, resolve
from uqflax.options import Options, option
from uqflax.report import Report
from uqflax.report.canvas import Picture

STEP, THROUGHPUT = "total_step", "throughput/replica_steps_per_second"
ENSEMBLE, MEMBERS, SCORES, CONFORMAL = "ensemble", "members", "scores", "conformal"
CALIBRATION, VERDICT, PICTURES, TABLES = "calibration", "verdict", "pictures", "tables"
MEMBERS_A_STAGE, MAX_MEMBERS, MAX_TARGETS = 8, 16, 20
POINTS, GROWTH, QUIET_SECONDS = 200, 0.05, 30  # see `_is_due`
PATIENCE_SECONDS = 30  # for the service to open a run, and again to take the last uploads
OF_CALIBRATION = ("calibration_error", "ece", "z_mean", "z_std")

Row = dict[str, Any]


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
        self._members: set[str] = set()
        self._sent: Block | None = None
        self._held: Block | None = None  # thinned out, unless it proves the last of its stage
        self._sent_at, self._has_warned = 0.0, False
        try:
            import wandb

            self._sender.begin(wandb)
        except Exception as error:
            self._sender.trouble = f"Nothing is logged to W&B: {error!r}."
        self._warn()

    def block(self, block: Block) -> None:
        if self._held and self._held.stage != block.stage:
            self._send(self._held)
        self._held = block
        if self._is_due(block):
            self._send(block)
        self._warn()

    def finish(self, model: Any) -> None:
        if self._held:
            self._send(self._held)
        try:
            if model is not None and self._sender.is_alive():
                self._sender.rows.put(_results(model))
        except Exception as error:
            self._sender.trouble = f"The results are not logged to W&B: {error!r}."
        finally:
            self._sender.end(exit_code=int(model is None))
        self._warn()

    def _is_due(self, block: Block) -> bool:
        """About POINTS a stage, and more early on, since it may stop long before its last step."""
        sent = self._sent
        if sent is None or sent.stage != block.stage or block.values.keys() - sent.values.keys():
            return True
        gap = min(block.steps / POINTS, GROWTH * sent.step)
        return block.step - sent.step >= gap or time.monotonic() - self._sent_at > QUIET_SECONDS

    def _send(self, block: Block) -> None:
        if self._sent is None or self._sent.stage != block.stage:
            new = [name for name in block.names[:MEMBERS_A_STAGE] if name not in self._members]
            self._members.update(new[: MAX_MEMBERS - len(self._members)])
        self._sent, self._held, self._sent_at = block, None, time.monotonic()
        if self._sender.is_alive():
            self._sender.rows.put(_curves(block, self._members))

    def _warn(self) -> None:
        if self._sender.trouble and not self._has_warned:
            self._has_warned = True
            warnings.warn(self._sender.trouble, UqflaxWarning, stacklevel=3)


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


class _Sender(threading.Thread):
    """Makes every call to wandb, so that one that hangs or raises never reaches the training."""

    def __init__(self, run_id: str, arguments: Row) -> None:
        super().__init__(name="uqflax-wandb", daemon=True)
        self.run_id, self.arguments, self.trouble, self.exit_code = run_id, arguments, "", 1
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.taken: list[Row | None] = []

    def begin(self, wandb: Any) -> None:
        self.wandb = wandb
        self.start()

    def end(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.rows.put(None)
        if self.is_alive():
            self.join(3 * PATIENCE_SECONDS)
        if self.is_alive():
            self.trouble = "W&B does not answer, so its copy of this run may be incomplete."

    def run(self) -> None:
        cause = ""
        # A run that failed to open or close can keep its id locked in wandb's own process.
        for mode, suffix in [(None, ""), ("offline", ""), ("offline", "-offline")]:
            try:
                run = self._open(mode, self.run_id + suffix)
                if cause:
                    sync = f"wandb sync --id {self.run_id} {Path(run.dir).parent}"
                    self.trouble = f"Logging to W&B offline ({cause}). To upload, run: {sync}"
                return self._feed(run)
            except Exception as error:
                cause = cause or " ".join(str(error).split()) or repr(error)
        self.trouble = f"Logging to W&B failed ({cause}). The fit is not affected."
        return None

    def _open(self, mode: str | None, run_id: str) -> Any:
        wandb, given = self.wandb, self.wandb.setup().settings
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
        # "create_new" leaves `wandb.run`, and any run of the user's own, as they are.
        how = {"mode": mode, "reinit": "create_new", "resume": "allow" if is_online else None}
        return wandb.init(id=run_id, settings=settings, **how, **self.arguments)

    def _feed(self, run: Any) -> None:
        try:
            run.define_metric("*", step_metric=STEP)
            step = run.step
            with tempfile.TemporaryDirectory() as folder:
                for row in self._from_the_first():
                    # W&B drops a row whose step goes back, as a resumed fit's does.
                    step = max(step, row.get(STEP, 0))
                    media = {key: self._medium(value, folder) for key, value in row.items()}
                    run.log(media, step=step, commit=True)
                    step += 1
        except Exception:
            with contextlib.suppress(Exception):
                run.finish(exit_code=1)
            raise
        run.finish(exit_code=self.exit_code)

    def _from_the_first(self) -> Iterator[Row]:
        """Every row until the end, with those that a failed run has already taken."""
        yield from filter(None, self.taken)
        while None not in self.taken[-1:]:
            self.taken.append(row := self.rows.get())
            if row:
                yield row

    def _medium(self, value: Any, folder: str) -> Any:
        if isinstance(value, Picture):
            file = Path(folder, f"{id(value)}.png")  # wandb would encode an image in memory again.
            file.write_bytes(value.png)
            return self.wandb.Image(str(file), caption=f"{value.title}. {value.caption}")
        if isinstance(value, list):
            columns = list(dict.fromkeys(key for row in value for key in row))
            return self.wandb.Table(columns, [[row.get(c) for c in columns] for row in value])
        return value


def _curves(block: Block, members: set[str]) -> Row:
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


def _results(model: Any) -> Row:
    """Numbers, sentences, pictures, and tables as lists of rows."""
    metrics, verdict = model.metrics, model.metrics["verdict"]
    targets = metrics.get("targets", {})
    row = _scores(metrics)
    for name in list(targets)[:MAX_TARGETS] if len(targets) > 1 else ():
        row |= {f"{key}/{_slug(name)}": value for key, value in _scores(targets[name]).items()}
    row[f"{CALIBRATION}/temperature"] = float(np.mean(model.temperature))
    row[f"{VERDICT}/passed"] = int(verdict["status"] == "pass")
    row[f"{VERDICT}/failed_checks"] = sum(check["failed"] for check in verdict["checks"])
    for part in (VERDICT, "convergence", "loo"):
        row |= {f"{part}/{key}": value for key, value in _scalars(metrics.get(part, {})).items()}
    tables = {
        "scores": [{"target": name, **_scalars(scores)} for name, scores in targets.items()],
        "conformal": [
            {"target": name, "level": float(level), **_scalars(at)}
            for name, scores in targets.items()
            for level, at in scores["levels"].items()
        ],
        "checks": verdict["checks"],
    }
    row |= {f"{TABLES}/{name}": rows for name, rows in tables.items() if rows}
    return row | (_pictures(model.page, len(targets) > 1) if isinstance(model.page, Report) else {})


def _scores(scores: Row) -> Row:
    row = {
        f"{CALIBRATION if key.removesuffix('_se') in OF_CALIBRATION else SCORES}/{key}": value
        for key, value in _scalars(scores).items()
    }
    for level, at in scores.get("levels", {}).items():
        percent = _slug(f"{100 * float(level):g}")  # To W&B, a dot in a key means nesting.
        row |= {f"{CONFORMAL}/{key}_{percent}": value for key, value in _scalars(at).items()}
    return row


def _pictures(report: Report, by_target: bool) -> Row:
    found = {}
    for section in report.sections:
        target = section.target if by_target else None
        for i, row in enumerate(section.rows):
            for picture in row.pictures:
                # Later rows repeat titles, and what follows a "·" differs between runs.
                parts = [row.heading if i else "", picture.title.split(" · ")[0], target]
                found["/".join([PICTURES, *(_slug(p).lower() for p in parts if p)])] = picture
    return found


def _scalars(values: Row) -> Row:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    return {key: value for key, value in plain.items() if isinstance(value, int | float | str)}


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")
