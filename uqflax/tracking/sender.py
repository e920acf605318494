"""The thread that makes every call to W&B's client."""

import contextlib
import queue
import shlex
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from uqflax.files import PAGE
from uqflax.report.gallery import Picture
from uqflax.tracking.keys import STEP, File, Row

if TYPE_CHECKING:
    import wandb

PATIENCE_SECONDS = 30  # for the service to open a run, and again to take the last uploads
_dropping = threading.Lock()


class Sender(threading.Thread):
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
                    sync = self._sync_command(run)
                    self.warning = f"Logging to W&B offline ({cause}). To upload, run: {sync}"
                self._log_all(run)
                return
            except Exception as error:
                cause = cause or " ".join(str(error).split()) or repr(error)
                if isinstance(error, ConnectionError):
                    self._drop_session()
        self.warning = f"Logging to W&B failed ({cause}). The fit is not affected."

    def _drop_session(self) -> None:
        """wandb's own process has died, as when Slurm preempts a job. The next run starts anew."""
        import wandb

        with _dropping, contextlib.suppress(Exception):
            if wandb.setup() is self._session:  # Another run may have started the next already.
                wandb.teardown()

    def _sync_command(self, run: "wandb.Run") -> str:
        """Under a sweep agent, the run has the agent's id and not the one that it was given."""
        folder, run_id = Path(run.dir).parent, run.id.removesuffix("-offline")
        if self._init_arguments["dir"] and run.id == run_id:  # One command serves a whole study.
            return f"wandb sync {shlex.quote(str(folder.parent))}/offline-run-*"
        return f"wandb sync --id {run_id} {shlex.quote(str(folder))}"

    def _open(self, run_id: str, mode: Literal["offline"] | None) -> "wandb.Run":
        import wandb

        self._session = wandb.setup()
        given = self._session.settings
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
                    media = {key: _as_media(value, run, folder) for key, value in row.items()}
                    media = {key: value for key, value in media.items() if value is not None}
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


def _as_media(value: Any, run: "wandb.Run", folder: str) -> Any:
    """A picture, a page or a list of rows as wandb's own type. Other files join the run's."""
    import wandb

    if isinstance(value, File):
        if value.name == PAGE:
            return wandb.Html(value.text, inject=False, data_is_not_path=True)
        (file := Path(run.dir, value.name)).write_text(value.text, encoding="utf-8")
        run.save(file, base_path=run.dir, policy="now", glob=False)
        return None
    if isinstance(value, Picture):
        file = Path(folder, f"{id(value)}.png")  # wandb would encode an image in memory again.
        file.write_bytes(value.png)
        return wandb.Image(str(file), caption=value.description)
    if isinstance(value, list):
        columns = list(dict.fromkeys(key for row in value for key in row))
        return wandb.Table(columns, [[row.get(column) for column in columns] for row in value])
    return value
