"""From images to results, for a torch model and an ONNX file alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.errors import UserError
from everlearn_runtime.files import SkippedFile, make_unreadable_error
from everlearn_runtime.inputs import NamedImage, ProgressCallback, decode_in_chunks
from everlearn_runtime.results import PhotoPrediction, PredictionFailure, RankedClass


class ImageOutput(NamedTuple):
    """A model's output for one image. `PhotoPrediction` documents the scalar fields."""

    probabilities: np.ndarray
    unknown: bool
    novelty: float | None
    compute: float | None


@dataclass(frozen=True, eq=False)
class ImageModel:
    """One version of a classifier, at one compute budget.

    Attributes:
        classes: The class names, in the order of the probabilities.
        preprocess: How an image is resized to the input.
        version: The model's version, if it is known.
        run_batch: Maps uint8 pixels (N, height, width, 3) to one output for each image.
    """

    classes: Sequence[str]
    preprocess: Preprocess
    version: int | None
    run_batch: Callable[[np.ndarray], list[ImageOutput]]

    def make_prediction(self, name: str, output: ImageOutput, top: int) -> PhotoPrediction:
        """Return the result for the image `name`, with the `top` most probable classes."""
        check_finite_values(output.probabilities, output.novelty or 0)
        ranked = [
            RankedClass(label=self.classes[index], confidence=float(output.probabilities[index]))
            for index in np.argsort(-output.probabilities, kind="stable")[:top]
        ]
        return PhotoPrediction(
            path=name,
            label=ranked[0]["label"],
            confidence=ranked[0]["confidence"],
            unknown=output.unknown,
            novelty=output.novelty,
            compute=output.compute,
            top=ranked,
            version=self.version,
        )


def check_finite_values(*outputs: np.ndarray | float) -> None:
    """Raise `UserError` if `outputs` contain NaN or infinity, as a diverged model's do."""
    if not all(np.isfinite(output).all() for output in outputs):
        raise UserError(
            "The model's outputs are not finite: its training diverged. Return to an earlier "
            "version with everlearn rollback, or train a new model."
        )


def predict_images(
    model: ImageModel,
    images: Sequence[NamedImage],
    top: int,
    thread_count: int,
    on_progress: ProgressCallback | None = None,
) -> list[PhotoPrediction | PredictionFailure]:
    """Return the results of `generate_predictions`, which documents the parameters.

    Raises:
        UserError: If `top` is below 1, or no image is readable.
    """
    if top < 1:
        raise UserError(f"`top` is {top}. Give at least 1.")
    results = list(generate_predictions(model, images, top, thread_count, on_progress))
    skipped = [
        SkippedFile(Path(item["path"]), item["error"]) for item in results if "error" in item
    ]
    if len(skipped) == len(results):
        raise make_unreadable_error(skipped)
    return results


def generate_predictions(
    model: ImageModel,
    images: Sequence[NamedImage],
    top: int,
    thread_count: int,
    on_progress: ProgressCallback | None = None,
) -> Iterator[PhotoPrediction | PredictionFailure]:
    """Yield one result for each of `images`, in order, decoding one chunk at a time.

    Args:
        model: The classifier.
        images: What `list_images` returned.
        top: The number of ranked classes in each result.
        thread_count: The number of decoding threads.
        on_progress: Receives the number of finished images and their total, after each chunk.
    """
    names = (image.name for image in images)
    for chunk in decode_in_chunks(images, model.preprocess, thread_count, on_progress):
        pixels = [item for item in chunk if isinstance(item, np.ndarray)]
        outputs = iter(model.run_batch(np.stack(pixels)) if pixels else [])
        for item, name in zip(chunk, names, strict=False):
            if isinstance(item, str):
                yield PredictionFailure(path=name, error=item)
            else:
                yield model.make_prediction(name, next(outputs), top)
