"""Decoding the rows of Parquet shards. Worker processes import this, so it imports no torch."""

import io
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from itertools import batched

import numpy as np

from everlearn.data.datasets.parquet_shards import Row, translate_read_errors
from everlearn_runtime.decoding.decode import Preprocess, decode_image

_PENDING_CHUNKS_PER_PROCESS = 2


def decode_row(row: Row, preprocess: Preprocess | None) -> np.ndarray:
    """Return the pixels of `row`, resized by `preprocess` if it is given."""
    with translate_read_errors(row):
        return decode_image(io.BytesIO(row.content), preprocess)


def decode_rows(rows: Iterable[Row], process_count: int, chunk_size: int) -> Generator[np.ndarray]:
    """Yield the pixels of each of `rows`, in order and at their own size.

    Threads would not help: most of a small image's decoding time is spent holding the GIL.

    Args:
        rows: The rows to decode.
        process_count: The number of worker processes. Below 2, this process decodes.
        chunk_size: The number of rows that a process receives at a time.
    """
    if process_count < 2:
        yield from (decode_row(row, None) for row in rows)
        return
    # Unlike multiprocessing's, these workers neither fork torch nor import the user's script.
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(process_count) as pool:
        pending: deque[Future[list[np.ndarray]]] = deque()
        for chunk in batched(rows, chunk_size, strict=False):
            pending.append(pool.submit(_decode_chunk, chunk))
            if len(pending) > _PENDING_CHUNKS_PER_PROCESS * process_count:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _decode_chunk(rows: Sequence[Row]) -> list[np.ndarray]:
    return [decode_row(row, None) for row in rows]
