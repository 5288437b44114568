"""Predictions of a torch model, through the code that the runtime shares."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from everlearn.callbacks import Progress
from everlearn.data.encoded import get_decode_thread_count
from everlearn.inference.predictor import Prediction, Predictor
from everlearn.learner.learner import Learner
from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.files import SkippedFile
from everlearn_runtime.inputs import NamedImage
from everlearn_runtime.prediction import (
    ImageModel,
    ImageOutput,
    check_finite_values,
    generate_predictions,
    predict_images,
)
from everlearn_runtime.results import PhotoPrediction, PredictionFailure, RankedClass


class Classification(NamedTuple):
    """The prediction for one image. `PhotoPrediction` documents the fields."""

    label: str
    confidence: float
    unknown: bool
    novelty: float | None
    compute: float
    top: list[RankedClass]


def create_image_model(
    predictor: Predictor, preprocess: Preprocess, version: int | None, threshold: float | None
) -> ImageModel:
    """Return `predictor` at the exit `threshold`, with the interface of an exported model."""

    def run_batch(pixels: np.ndarray) -> list[ImageOutput]:
        prediction = predictor.predict(torch.from_numpy(pixels), threshold)
        rows = zip(
            prediction.probabilities.numpy(),
            prediction.unknown.tolist(),
            prediction.novelty.tolist(),
            prediction.image_costs,
            strict=True,
        )
        return [
            ImageOutput(
                probabilities,
                unknown,
                novelty if prediction.calibration else None,
                cost,
            )
            for probabilities, unknown, novelty, cost in rows
        ]

    return ImageModel(predictor.label_map.classes, preprocess, version, run_batch)


def predict_photos(
    learner: Learner,
    images: Sequence[NamedImage],
    progress: Progress,
    threshold: float | None,
    top: int,
) -> list[PhotoPrediction | PredictionFailure]:
    """Return the result of `PhotoModel.predict` for `images`, at the exit `threshold`."""
    model = create_image_model(learner.predictor(), learner.preprocess, learner.version, threshold)
    on_progress = partial(progress.stage_advanced, "predict")
    return predict_images(model, images, top, get_decode_thread_count(), on_progress)


def classify_files(
    predictor: Predictor,
    preprocess: Preprocess,
    paths: Sequence[Path],
    progress: Progress,
    compute: float | None = None,
    top: int = 1,
) -> Iterator[Classification | SkippedFile]:
    """Yield one result for each of `paths`, in order, decoding one chunk of files at a time.

    Args:
        predictor: The model.
        preprocess: How to decode and resize a file.
        paths: The photo files.
        progress: Receives the stage "predict".
        compute: The budget for early exits, or None.
        top: The number of ranked classes in each result.
    """
    model = create_image_model(predictor, preprocess, None, predictor.get_threshold(compute))
    images = [NamedImage(str(path), path) for path in paths]
    on_progress = partial(progress.stage_advanced, "predict")
    results = generate_predictions(model, images, top, get_decode_thread_count(), on_progress)
    for result, path in zip(results, paths, strict=True):
        if "error" in result:
            yield SkippedFile(path, result["error"])
            continue
        assert result["compute"] is not None
        yield Classification(
            label=result["label"],
            confidence=result["confidence"],
            unknown=result["unknown"],
            novelty=result["novelty"],
            compute=result["compute"],
            top=result["top"],
        )


def check_finite(prediction: Prediction) -> None:
    """Raise `UserError` if `prediction` contains NaN or infinity, as a diverged model's does."""
    check_finite_values(prediction.probabilities.numpy(), prediction.novelty.numpy())
