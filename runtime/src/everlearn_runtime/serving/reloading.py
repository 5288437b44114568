"""Following a model that changes on disk."""

import asyncio
import ctypes
import logging
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from everlearn_runtime.prediction import ImageModel
from everlearn_runtime.text import escape_control_characters

RETRY_SECONDS = 5
_RELEASE_DELAY_SECONDS = 2  # by then, the requests that hold the previous model have ended
_logger = logging.getLogger("everlearn_runtime")


def _release_free_memory() -> None:
    """Return freed heap pages to the system. glibc would keep those of each replaced model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class ModelReloader:
    """Holds the newest model that could be loaded.

    Args:
        watched_file: The file that changes whenever the model does.
        load_model: Returns the model that is now on disk.
        max_waiting: How many requests may wait for a reload. Further ones get the previous model,
            so that a reload under heavy load overflows no queue.

    Attributes:
        model: The model that is served.
        error: Why the model on disk cannot be loaded, or None if `model` is that one.
    """

    def __init__(
        self, watched_file: Path, load_model: Callable[[], ImageModel], max_waiting: int
    ) -> None:
        self._watched_file = watched_file
        self._load_model = load_model
        self._max_waiting = max_waiting
        self._waiting_count = 0
        # One thread for every load, so that each reuses the memory that the last but one freed.
        self._executor = ThreadPoolExecutor(1, "everlearn-reload")
        self._task: asyncio.Task[None] | None = None
        self._retry_time = 0.0
        self._signature = self._read_signature()
        self.model = self._executor.submit(self._load_verified_model).result()
        self.error: str | None = None
        _release_free_memory()

    async def get_model(self) -> ImageModel:
        """Return the model, after waiting for a reload if the watched file has changed."""
        # The file may have changed again since a reload in progress began, hence two rounds.
        for _ in range(2):
            task = self._start_reload_if_due()
            is_current = self._read_signature() == self._signature
            if task is None or is_current or self._waiting_count >= self._max_waiting:
                break
            self._waiting_count += 1
            try:
                await asyncio.shield(task)
            finally:
                self._waiting_count -= 1
        return self.model

    def _start_reload_if_due(self) -> asyncio.Task[None] | None:
        """Start a reload after a change or an earlier failure. Return the one in progress."""
        if self._task is None:
            is_retry_due = self.error is not None and time.monotonic() >= self._retry_time
            if is_retry_due or self._read_signature() != self._signature:
                self._task = asyncio.create_task(self._reload_model())
        return self._task

    async def _reload_model(self) -> None:
        signature = self._read_signature()
        loop = asyncio.get_running_loop()
        try:
            self.model = await loop.run_in_executor(self._executor, self._load_verified_model)
            self.error = None
        except Exception as error:  # whatever is wrong with the new model, the old one still works
            if str(error) != self.error:
                cause = escape_control_characters(error)
                _logger.warning("Still serving version %s: %s", self.model.version, cause)
            self.error = str(error)
            self._retry_time = time.monotonic() + RETRY_SECONDS
        loop.call_later(_RELEASE_DELAY_SECONDS, self._executor.submit, _release_free_memory)
        self._signature = signature
        self._task = None

    def _load_verified_model(self) -> ImageModel:
        """Load the model and classify a blank image, which also fills the model's caches."""
        model = self._load_model()
        (output,) = model.run_batch(np.zeros((1, *model.preprocess.size, 3), np.uint8))
        model.make_prediction("", output, top=1)
        return model

    def _read_signature(self) -> tuple[int, ...] | None:
        try:
            status = self._watched_file.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
