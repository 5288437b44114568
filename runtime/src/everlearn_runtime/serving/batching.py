"""Running the images of concurrent requests as one batch."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from everlearn_runtime.prediction import ImageModel, ImageOutput

MAX_BATCH_SIZE = 32


class _Job(NamedTuple):
    model: ImageModel
    pixels: np.ndarray
    future: asyncio.Future[ImageOutput]


class Batcher:
    """A batch is whatever arrived while the previous one ran, so a lone request never waits."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "everlearn-inference")
        self._jobs: deque[_Job] = deque()
        self._task: asyncio.Task[None] | None = None

    async def run_image(self, model: ImageModel, pixels: np.ndarray) -> ImageOutput:
        """Return the output of `model` for the uint8 `pixels` (height, width, 3)."""
        job = _Job(model, pixels, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_queued_jobs())
        return await asyncio.shield(job.future)

    async def _run_queued_jobs(self) -> None:
        while self._jobs:
            await self._run_batch(self._take_batch())

    def _take_batch(self) -> list[_Job]:
        """Remove and return the oldest jobs that have one model."""
        batch = [self._jobs.popleft()]
        while self._jobs and self._jobs[0].model is batch[0].model and len(batch) < MAX_BATCH_SIZE:
            batch.append(self._jobs.popleft())
        return batch

    async def _run_batch(self, batch: list[_Job]) -> None:
        loop = asyncio.get_running_loop()
        try:
            pixels = np.stack([job.pixels for job in batch])
            outputs = await loop.run_in_executor(self._executor, batch[0].model.run_batch, pixels)
        except Exception as error:  # it belongs to these requests, and later ones may succeed
            for job in batch:
                job.future.set_exception(error)
        else:
            for job, output in zip(batch, outputs, strict=True):
                job.future.set_result(output)
