"""Progress output on stderr."""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, Self

import rich.progress
from rich.console import Console
from rich.table import Column

from everlearn.callbacks import Progress
from everlearn.cli.display import print_skipped, print_status
from everlearn.text import escape_control_characters, format_count

_MAX_LISTED_CLASSES = 100

_STATUS_INTERVAL_SECONDS = 10
_MAX_LISTED_CLASSES = 30


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class ProgressBars(Progress):
    """Shows a bar for the run and one for its stage on a terminal, and status lines elsewhere.

    Attributes:
        results_path: The path of results.json, once a benchmark has written it.
    """

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.fields[losses]}", markup=False, table_column=Column()),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            speed_estimate_period=3600,
            disable=not console.is_terminal,
        )
        self._run_bar = self._bars.add_task("Loading", total=None, losses="")
        self._stage_bar = self._bars.add_task("", visible=False, losses="")
        self._run_name = ""
        self._run_start_time = 0.0
        self._first_task = 0
        self._task_count = 0
        self._stage_name = ""
        self._stage_start_time = 0.0
        self._first_step = 0
        self._last_status_time = time.monotonic()
        self.results_path: Path | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def time_estimated(self, seconds: Mapping[str, float]) -> None:
        for name, remaining in {**seconds, "in all": sum(seconds.values())}.items():
            print_status(f"{name}: about {_format_duration(remaining)} of training")

    def classes_found(self, names: Sequence[str]) -> None:
        listed = ", ".join(names[:_MAX_LISTED_CLASSES])
        if len(names) > _MAX_LISTED_CLASSES:
            listed += f" and {len(names) - _MAX_LISTED_CLASSES} more"
        print_status(f"Found {format_count(len(names), 'class')}: {listed}")

    def run_started(self, name: str, finished_tasks: int, tasks: int) -> None:
        self._run_name = name
        self._run_start_time = time.monotonic()
        self._first_task = finished_tasks
        self._task_count = tasks
        description = name.rpartition("/")[2]  # a sweep point's name would fill the line
        self._bars.reset(
            self._run_bar, description=description, total=tasks, completed=finished_tasks, losses=""
        )
        if finished_tasks:
            print_status(f"{name}: {finished_tasks} of {tasks} tasks are done already")

    def job_changed(self, name: str, status: str) -> None:
        self._bars.update(self._run_bar, description="Waiting for jobs")
        print_status(f"{name}: {status}")

    def stage_advanced(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage_name:
            self._stage_name = stage
            self._stage_start_time = now
            self._first_step = done
            self._bars.reset(
                self._stage_bar, description=stage, total=total, visible=True, losses=""
            )
        self._bars.update(self._stage_bar, completed=done, total=total)
        self._bars.update(self._run_bar, visible=bool(self._run_name))

        # A benchmark prints a line for each task instead.
        prints_status = self._bars.disable and not self._run_name and done > self._first_step
        if prints_status and now - self._last_status_time > _STATUS_INTERVAL_SECONDS:
            self._last_status_time = now
            seconds_per_step = (now - self._stage_start_time) / (done - self._first_step)
            remaining = _format_duration(seconds_per_step * (total - done))
            print_status(f"{stage}: {done}/{total}, {remaining} left")

    def losses_computed(
        self, task: int, stage: str, epoch: int, losses: Mapping[str, float]
    ) -> None:
        text = " ".join(f"{name}={value:.3g}" for name, value in losses.items())
        self._bars.update(self._stage_bar, losses=escape_control_characters(text))

    def photos_found(
        self, counts: Mapping[str, int], new: Collection[str], skipped: Sequence[Any]
    ) -> None:
        print_skipped(skipped)
        if counts:
            photos = format_count(sum(counts.values()), "photo")
            classes = format_count(len(counts), "class")
            print_status(f"Found {photos} of {classes} ({len(new)} new):")
        new_names = set(new)
        for name, count in islice(counts.items(), _MAX_LISTED_CLASSES):
            print_status(f"  {name}: {count}{'' if name in new_names else ' (known)'}")
        if len(counts) > _MAX_LISTED_CLASSES:
            print_status(f"  and {len(counts) - _MAX_LISTED_CLASSES} more; --json lists them all")

    def task_scored(self, task: int, accuracy: float) -> None:
        self._bars.update(self._run_bar, completed=task)
        seconds_per_task = (time.monotonic() - self._run_start_time) / (task - self._first_task)
        remaining = _format_duration(seconds_per_task * (self._task_count - task))
        print_status(
            f"{self._run_name}: task {task}/{self._task_count}, accuracy {accuracy:.2f}, "
            f"{remaining} left"
        )

    def results_written(self, path: Path) -> None:
        self.results_path = path
