"""The thread that talks to the W&B client, and falls back to an offline run."""

import contextlib
import queue
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uqflax.report.canvas import Picture
from uqflax.reporting.wandb_keys import STEP, Row

PATIENCE_SECONDS = 30  # for the service to open a run, and again to take the last uploads


class Sender(threading.Thread):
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
