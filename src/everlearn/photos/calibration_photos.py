"""Reading the unlabelled photos on which exit thresholds and 8-bit ranges are calibrated."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from everlearn.callbacks import Progress
from everlearn.data.encoded import stack_images
from everlearn.data.listing.directories import Listing, SkippedFile
from everlearn.data.photos import Photo, deduplicate_photos, read_in_chunks, warn_skipped
from everlearn.errors import UserError
from everlearn.learner.learner import Learner
from everlearn.photos.results import CalibrationResult
from everlearn.storage import PathLike
from everlearn_runtime.files import make_unreadable_error
from everlearn_runtime.inputs import list_images

MIN_PHOTO_COUNT = 30  # fewer say too little about the mean cost of a threshold
MAX_PHOTO_COUNT = 3000  # enough to bound a disagreement of 0.1%; 450 MB at 224 pixels


class CalibrationPhotos(NamedTuple):
    """Decoded photos.

    Attributes:
        pixels: uint8 images (N, height, width, 3).
        is_training_photo: Whether the model has learned each. Its exits are overconfident on those.
    """

    pixels: Tensor
    is_training_photo: Tensor

    @property
    def unseen_pixels(self) -> Tensor:
        return self.pixels[~self.is_training_photo]

    @property
    def unseen_count(self) -> int:
        return int((~self.is_training_photo).sum())

    def describe_shortage(self) -> str:
        """Return the cause and the remedy if `unseen_count` is below `MIN_PHOTO_COUNT`."""
        return (
            f"Exit thresholds need at least {MIN_PHOTO_COUNT} photos that the model was not "
            f"trained on, and {self.unseen_count} of these {len(self.pixels):,} qualify. Give "
            "more, like those that it will classify."
        )


def select_evenly(row_count: int, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced indices below `row_count`."""
    return torch.linspace(0, row_count - 1, min(row_count, max_count)).round().long()


def list_unlabelled_photos(paths: PathLike | Sequence[PathLike], progress: Progress) -> list[Photo]:
    """Return the distinct photos in `paths`, which are files or directories."""
    files = [(image.source, "") for image in list_images(paths)]
    if not all(isinstance(source, Path) for source, _ in files):
        raise UserError("Calibration photos must be paths. Give pixels to Learner.calibrate.")
    photos, skipped = deduplicate_photos(Listing(cast("list[tuple[Path, str]]", files)), progress)
    if not photos:
        raise make_unreadable_error(skipped)
    warn_skipped(skipped)
    return photos


def read_calibration_photos(
    learner: Learner, photos: Sequence[Photo], progress: Progress, max_count: int = MAX_PHOTO_COUNT
) -> CalibrationPhotos:
    """Decode at most `max_count` of `photos`, evenly spaced, and warn about unreadable ones."""
    photos = [photos[index] for index in select_evenly(len(photos), max_count).tolist()]
    paths = [photo.path for photo in photos]
    chunks = read_in_chunks(paths, learner.preprocess, np.asarray, "read", progress)
    images = []
    content_hashes = []
    skipped = []
    for photo, item in zip(photos, chain.from_iterable(chunks), strict=True):
        if isinstance(item, SkippedFile):
            skipped.append(item)
        else:
            images.append(item)
            content_hashes.append(photo.content_hash)
    if not images:
        raise make_unreadable_error(skipped)
    warn_skipped(skipped)
    training_hashes = learner.state.seen.content_hashes
    is_training_photo = torch.isin(torch.tensor(content_hashes), training_hashes)
    return CalibrationPhotos(stack_images(images), is_training_photo)


def calibrate_exits(
    learner: Learner, paths: PathLike | Sequence[PathLike], progress: Progress
) -> CalibrationResult:
    """Return the result of `PhotoModel.calibrate`, which documents the parameters."""
    learner.predictor().check_has_exits()
    photos = read_calibration_photos(learner, list_unlabelled_photos(paths, progress), progress)
    pixels = photos.unseen_pixels
    if len(pixels) < MIN_PHOTO_COUNT:
        raise UserError(photos.describe_shortage())
    progress.stage_advanced("calibrate", 0, 1)
    learner.calibrate(pixels)
    return CalibrationResult(
        version=learner.version,
        images=len(pixels),
        training_photos=len(photos.pixels) - len(pixels),
    )
