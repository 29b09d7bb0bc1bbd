"""logger=wandb: one Weights & Biases run for all attempts.

wandb takes each step once and in order, so a step's values are sent together, when the next step
begins. An attempt sends only what the server lacks, whether from metrics.jsonl or as it trains.
Offline there is no server to ask, so each attempt's folder gets the whole history.
"""

import html
import json
import logging
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import write_json
from trainkeel.base.undo import after_job
from trainkeel.loggers import Logger, RunInfo
from trainkeel.loggers.media import Converter, bins, pixels
from trainkeel.run.folder import read_result
from trainkeel.run.manifest import in_background
from trainkeel.stats import Histogram, Image, Text

__all__ = ["WandbLogger"]

log = logging.getLogger(__name__)

SETTINGS = {
    "silent": True,
    # The console, the command line, the git remote and the code may all hold credentials.
    "console": "off",
    "x_disable_meta": True,
    "disable_git": True,
    "save_code": False,
    "x_save_requirements": False,  # their URLs too; attempts/ has the versions
    "x_transaction_log_flush_interval": 1.0,  # seconds of rows that a kill can take
}


class WandbLogger(Logger):
    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str | int | float] | str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        timeout: float = 12.0,
        close_timeout: float = 300.0,
    ) -> None:
        """`timeout` is how long the server may take to open the run, and to take the last rows.

        A finished run has no later attempt to send those, so it then gets `close_timeout` more.
        """
        tags = [tags] if isinstance(tags, str) else tags or []
        self._tags = [str(tag) for tag in tags]
        if invalid := [tag for tag in self._tags if not 1 <= len(tag) <= 64]:
            raise UsageError(f"wandb takes tags of 1 to 64 characters. Change {invalid[0]!r}.")
        if project and (len(project) > 128 or set(project) & set("/\\#?%:")):
            raise UsageError(
                "wandb takes a project of up to 128 characters, and none of /\\#?%:. "
                f"Change {project!r}."
            )
        self._project, self._entity, self._name, self._group = project, entity, name, group
        self._mode, self._timeout, self._close_timeout = mode, timeout, close_timeout
        self._reopened = False
        self.seconds_to_finish = 2 * timeout + close_timeout
        self._convert = Converter(_as_wandb)
        self._run: Any = None
        self._step = 0
        self._row: dict[str, Any] = {}  # of that step, not yet sent
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would use the network offline
        if "WANDB_SERVICE" not in os.environ:  # or else the caller's own runs share wandb's process
            after_job(in_background, "logger", _stop_service)

    def start(self, run: RunInfo) -> None:
        self._info = run
        self._run = self._open(run)
        self._first_missing = self._run.step if self._run.resumed else 0
        if self._run.offline:
            folder = shlex.quote(str(Path(self._run.dir).parent))
            log.info(f"wandb is offline. To upload this run: wandb sync {folder}")
        elif not self._run.disabled:
            log.info(f"wandb: {self._run.url}")
        for step, values in run.earlier_rows():
            self.write(step, values)

    def write(self, step: int, values: dict[str, Any]) -> None:
        if self._run is None or step < self._first_missing:
            return
        if step != self._step:
            self._send()
        self._step = step
        self._row |= values

    def close(self, status: str) -> None:
        if self._run is None:
            return
        result = read_result(self._info.folder)
        if status == "preempted" and str(result.get("step")) in result.get("pauses", {}):
            status = "finished"  # it may be pruned, and then no attempt follows
        # The step at which a run stopped may get its evaluation in the next attempt.
        more = status != "finished" and self._step >= result.get("step", 0)
        if self._run.offline or not more:
            self._send()
        if status == "preempted":
            self._run.mark_preempting()
        try:
            self._run.finish(exit_code=int(status != "finished"))
        except TimeoutError:
            if status == "finished" and self._mode != "offline":
                self._finish_again()
            else:
                log.warning("wandb's server didn't take the last rows in time.")

    def _finish_again(self) -> None:
        """wandb fixes its limit when a run opens, so a longer one means opening the run again.

        That also tells a slow server from a dead one, for which the run goes offline at once.
        """
        import wandb

        if self._reopened:
            log.warning("wandb's server didn't take the last rows in time.")
            self._go_offline()  # syncing an online folder would double the rows that arrived
        else:
            log.warning(
                "wandb's server hasn't taken the last rows yet. Their numbers are sent again, for "
                f"up to {self._close_timeout:g} s (logger.wandb.close_timeout)."
            )
            wandb.teardown()
        self._reopened = True
        self.start(replace(self._info, step=self._step))
        self.close("finished")

    def _open(self, run: RunInfo) -> Any:
        import wandb

        defaults = self._start_service()
        sweep = Path(run.sweep).name if run.sweep else None
        arguments: dict[str, Any] = {
            "id": run.id,
            "dir": run.folder,
            "project": self._project or defaults.project or "trainkeel",
            "entity": self._entity,
            "name": self._name or defaults.run_name or run.folder.name,
            "group": self._group or defaults.run_group or sweep,
            "tags": self._tags or None,
            "config": run.config,
        }
        # An agent chooses the run, and an attempt that is started by hand must go on in it.
        trial = run.folder / "wandb" / f"trial-{run.id}.json"
        if defaults.sweep_id:
            chosen = {"id": defaults.run_id, "project": defaults.project, "entity": defaults.entity}
            write_json(trial, chosen)
        if trial.exists():
            arguments |= json.loads(trial.read_bytes())
        if defaults.mode in ("offline", "dryrun", "disabled"):
            return wandb.init(**arguments)
        try:
            if wandb.login(prompt=False, verify=False):
                return wandb.init(**arguments, resume="allow")
            log.info("wandb has no API key. To give it one, run: wandb login")
        except (wandb.Error, TimeoutError) as error:
            log.warning(f"wandb can't open the run on its server: {describe(error)}")
            self._go_offline()
            self._start_service()
        return wandb.init(**arguments, mode="offline")

    def _go_offline(self) -> None:
        import wandb

        wandb.teardown()  # its service would hold on to the run's id
        self._mode = "offline"

    def _start_service(self) -> Any:
        """Starts the process that does wandb's work, which ends however this one does.

        Returns the settings, with those from the environment and wandb's own files.
        """
        import wandb

        to_finish = self._close_timeout if self._reopened else self._timeout
        limits = {"init_timeout": self._timeout, "finish_timeout": to_finish}
        chosen = {"mode": self._mode} if self._mode else {}
        settings = wandb.Settings(**SETTINGS, **limits, **chosen, finish_timeout_raises=True)
        session = wandb.setup(settings)
        # A process that replaces this one, as after running out of memory, needs its own service.
        os.environ.pop("WANDB_SERVICE", None)
        return session.settings

    def _send(self) -> None:
        row, self._row = self._row, {}
        if row:
            self._run.log(self._convert(row), step=self._step, commit=True)


def _stop_service() -> None:
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def _as_wandb(value: Any) -> Any:
    import wandb

    if isinstance(value, Image):
        return wandb.Image(pixels(value.value))
    if isinstance(value, Histogram):
        return wandb.Histogram(np_histogram=bins(value.value))
    if isinstance(value, Text):
        return wandb.Html(f"<pre>{html.escape(str(value.value))}</pre>")
    return value
