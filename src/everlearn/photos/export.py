"""Exporting a learner's current version, and verifying the result on photos."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from everlearn.callbacks import Progress
from everlearn.data.encoded import decode_rows, stack_images
from everlearn.data.listing.directories import SkippedFile
from everlearn.data.photos import Photo, read_in_chunks, warn_skipped
from everlearn.errors import UserError
from everlearn.export.convert import (
    calibrate_on_graph,
    convert_predictor,
    finalize_model,
    set_default_threshold,
)
from everlearn.export.samples import SAMPLE_COUNT, create_generic_images
from everlearn.export.session import encode_threshold
from everlearn.export.verification import (
    EXPORT_DEVICE,
    Batches,
    Comparison,
    verify_model,
)
from everlearn.inference.disagreement import check_image_count
from everlearn.inference.predictor import create_predictor
from everlearn.inference.thresholds import check_exit_options, choose_threshold
from everlearn.learner.erasure import erase_head_rows
from everlearn.learner.learner import Learner
from everlearn.photos.calibration_photos import (
    MAX_PHOTO_COUNT,
    MIN_PHOTO_COUNT,
    CalibrationPhotos,
    read_calibration_photos,
    select_evenly,
)
from everlearn.photos.evaluation import CHECK_FILES, make_empty_evaluation_error
from everlearn.photos.prediction import check_finite
from everlearn.photos.results import ExportResult
from everlearn.training.stages import move_state
from everlearn_runtime.decoding.decode import Preprocess

_COMPARED_PHOTO_COUNT = 100  # of the calibration photos, if there are no check photos


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `PhotoModel.export` that shape the file."""

    int8: bool
    compute: float | None
    max_disagreement: float | None
    all_outputs: bool

    @property
    def has_exit_option(self) -> bool:
        return self.compute is not None or self.max_disagreement is not None


class ExportedModel(NamedTuple):
    """A verified file.

    Attributes:
        content: The serialized ONNX model.
        threshold: Its default exit threshold; None if by default no image exits early.
        int8_calibration: A description of the images that gave the 8-bit ranges; None for float.
        measure: A description of the images in `comparison`.
        comparison: The file's predictions beside those of torch's full network.
    """

    content: bytes
    threshold: float | None
    int8_calibration: str | None
    measure: str
    comparison: Comparison

    def to_dict(self, path: Path, version: int) -> ExportResult:
        """Summarize the export of the model version `version` to `path`."""
        comparison = self.comparison
        image_count = len(comparison.onnx_labels)
        return ExportResult(
            file=str(path),
            version=version,
            bytes=len(self.content),
            measure=self.measure,
            images=image_count,
            agreement=comparison.agreement,
            accuracy=comparison.onnx_accuracy,
            torch_accuracy=comparison.torch_accuracy,
            photos_per_second=image_count / comparison.onnx_seconds,
            torch_photos_per_second=image_count / comparison.torch_seconds,
            compute=fmean(comparison.costs),
            threshold=self.threshold,
            int8_calibration=self.int8_calibration,
        )


def export_learner(
    learner: Learner,
    options: ExportOptions,
    calibration_photos: Sequence[Photo],
    check_photos: Sequence[Photo],
    progress: Progress,
) -> ExportedModel:
    """Convert a learner to ONNX, and compare the result with torch in float32.

    Args:
        learner: The model to export.
        options: The precision, the default threshold and the outputs.
        calibration_photos: Photos for the 8-bit ranges and the exit thresholds. They may be empty.
        check_photos: Labelled photos for the comparison. They may be empty.
        progress: Receives the stages.

    Raises:
        UserError: If an option does not apply to the model, or the file disagrees with torch.
    """
    state = move_state(copy.deepcopy(learner.state), EXPORT_DEVICE)
    erase_head_rows(state)
    predictor = create_predictor(state, EXPORT_DEVICE)
    check_exit_options(predictor, options.compute, options.max_disagreement)
    calibration = _read_calibration(learner, options, calibration_photos, progress)
    threshold_images = _select_threshold_images(calibration, options) if predictor.policy else None
    if threshold_images is None:  # before the slow conversion, since it may raise
        threshold = choose_threshold(state, predictor, options.compute, options.max_disagreement)
    elif options.max_disagreement is not None:
        check_image_count(options.max_disagreement, len(threshold_images))
    samples, sample_source = _select_samples(learner, options, calibration, check_photos, progress)
    progress.stage_advanced("export", 0, 1)
    check_finite(predictor.predict(samples[:2]))
    model = convert_predictor(predictor, samples, options.int8)

    if threshold_images is not None:
        predictor = calibrate_on_graph(model, predictor, threshold_images)
        threshold = choose_threshold(state, predictor, options.compute, options.max_disagreement)
    if threshold is not None:
        threshold = float(encode_threshold(threshold))
        set_default_threshold(model, threshold)

    measure = sample_source
    image_sets: list[Batches] = [[(samples, [])]]
    if check_photos:
        measure = "--check photos"
        image_sets.append(_read_labelled_batches(check_photos, learner.preprocess, progress))
    elif calibration:
        rows = select_evenly(len(calibration.pixels), _COMPARED_PHOTO_COUNT)
        image_sets.append([(calibration.pixels[rows], [])])
    comparison = verify_model(model, predictor, image_sets, options.int8, threshold is not None)

    all_outputs = options.all_outputs or options.has_exit_option
    finalize_model(model, predictor, learner.version, learner.preprocess.to_dict(), all_outputs)
    content = model.SerializeToString()
    int8_calibration = sample_source if options.int8 else None
    return ExportedModel(content, threshold, int8_calibration, measure, comparison)


def _read_calibration(
    learner: Learner, options: ExportOptions, photos: Sequence[Photo], progress: Progress
) -> CalibrationPhotos | None:
    if not photos:
        return None
    has_exits = learner.predictor().policy is not None
    if not has_exits and not options.int8:
        raise UserError(
            "`calibration` sets 8-bit ranges and exit thresholds, and this export has neither. "
            "Give `int8`, or omit `calibration`."
        )
    max_count = MAX_PHOTO_COUNT if has_exits else _COMPARED_PHOTO_COUNT
    return read_calibration_photos(learner, photos, progress, max_count)


def _select_threshold_images(
    calibration: CalibrationPhotos | None, options: ExportOptions
) -> Tensor | None:
    """Return the images to choose exit thresholds from; None keeps the model's own choice."""
    if calibration is None:
        return None
    if calibration.unseen_count >= MIN_PHOTO_COUNT:
        return calibration.unseen_pixels
    if not options.int8:
        raise UserError(calibration.describe_shortage())
    if options.has_exit_option:
        message = f"`calibration` sets only the 8-bit ranges. {calibration.describe_shortage()}"
        warnings.warn(message, stacklevel=1)
    return None


def _select_samples(
    learner: Learner,
    options: ExportOptions,
    calibration: CalibrationPhotos | None,
    check_photos: Sequence[Photo],
    progress: Progress,
) -> tuple[Tensor, str]:
    """Return `SAMPLE_COUNT` images from the best source, and a description of that source."""
    memory = learner.state.memory
    if calibration:
        pixels = calibration.pixels[select_evenly(len(calibration.pixels), SAMPLE_COUNT)]
        source = "--calibration photos"
    elif check_photos and options.int8:
        with warnings.catch_warnings(action="ignore"):  # the comparison reports unreadable photos
            pixels = read_calibration_photos(learner, check_photos, progress, SAMPLE_COUNT).pixels
        source = "--check photos"
    elif len(memory) >= SAMPLE_COUNT:
        return decode_rows(memory.pixels, select_evenly(len(memory), SAMPLE_COUNT)), "stored images"
    else:
        return create_generic_images(learner.preprocess.size), "generic images"
    if len(pixels) < SAMPLE_COUNT:  # ranges from a few photos would clip the others
        pixels = torch.cat([pixels, create_generic_images(learner.preprocess.size)[len(pixels) :]])
    return pixels, source


def _read_labelled_batches(
    photos: Sequence[Photo], preprocess: Preprocess, progress: Progress
) -> Iterator[tuple[Tensor, list[str]]]:
    paths = [photo.path for photo in photos]
    remaining_labels = (photo.name for photo in photos)
    skipped = []
    for chunk in read_in_chunks(paths, preprocess, np.asarray, "check", progress):
        images = []
        labels = []
        for item, label in zip(chunk, remaining_labels, strict=False):
            if isinstance(item, SkippedFile):
                skipped.append(item)
            else:
                images.append(item)
                labels.append(label)
        if images:
            yield stack_images(images), labels
    if len(skipped) == len(photos):
        raise make_empty_evaluation_error(skipped)
    warn_skipped(skipped, CHECK_FILES)
