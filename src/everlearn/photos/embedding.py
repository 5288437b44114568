"""Feature vectors of images."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from torch.nn import functional as F

from everlearn.callbacks import Progress
from everlearn.data.encoded import get_decode_thread_count, stack_images
from everlearn.data.listing.directories import SkippedFile
from everlearn.data.photos import summarize_skipped
from everlearn.inference.batched import extract_features
from everlearn.learner.learner import Learner
from everlearn_runtime.files import make_unreadable_error
from everlearn_runtime.inputs import NamedImage, decode_in_chunks


def embed_images(
    learner: Learner, images: Sequence[NamedImage], progress: Progress
) -> tuple[np.ndarray, dict[int, str]]:
    """Return a unit vector for each of `images`, and the reason for each unreadable index.

    The row of an unreadable image is NaN.
    """
    network = learner.state.main
    width = network.get_heads()[-1].in_features
    embeddings = np.full((len(images), width), np.nan, np.float32)
    failures = {}
    on_progress = partial(progress.stage_advanced, "embed")
    start = 0
    for chunk in decode_in_chunks(
        images, learner.preprocess, get_decode_thread_count(), on_progress
    ):
        pixels_by_row = {}
        for row, item in enumerate(chunk, start):
            if isinstance(item, str):
                failures[row] = item
            else:
                pixels_by_row[row] = item
        if pixels_by_row:
            pixels = stack_images(list(pixels_by_row.values()))
            features = extract_features(network, pixels, learner.device)
            embeddings[list(pixels_by_row)] = F.normalize(features).numpy()
        start += len(chunk)
    return embeddings, failures


def embed_photos(learner: Learner, images: Sequence[NamedImage], progress: Progress) -> np.ndarray:
    """Return the result of `PhotoModel.embed`."""
    embeddings, failures = embed_images(learner, images, progress)
    skipped = [SkippedFile(Path(images[row].name), reason) for row, reason in failures.items()]
    if len(skipped) == len(images):
        raise make_unreadable_error(skipped)
    if skipped:
        summary = summarize_skipped(skipped)
        warnings.warn(f"The rows of unreadable images are NaN: {summary}.", stacklevel=3)
    return embeddings
