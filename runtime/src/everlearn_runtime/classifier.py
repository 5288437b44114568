"""Classifying images with an exported ONNX file."""

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from everlearn_runtime.errors import UserError
from everlearn_runtime.files import PathLike, resolve_existing_path
from everlearn_runtime.inputs import ImageInput, list_images
from everlearn_runtime.onnx_file import load_onnx_file, run_in_batches
from everlearn_runtime.prediction import ImageModel, ImageOutput, predict_images
from everlearn_runtime.results import PhotoPrediction, PredictionFailure
from everlearn_runtime.serving.options import ServerOptions, check_serve_extra

if TYPE_CHECKING:
    from everlearn_runtime.serving.server import Server

_BUDGET_TOLERANCE = 1e-9


class Classifier:
    """An exported model, which needs no torch. Threads may share one object.

    Args:
        file: An ONNX file that `everlearn export` wrote.
        threads: The number of threads for decoding and for the network. By default, one for each
            core that the process may use.

    Raises:
        UserError: If the file is missing or damaged, or everlearn did not write it.
    """

    def __init__(self, file: PathLike, *, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise UserError(f"`threads` is {threads}. Give at least 1.")
        self._thread_count = threads or os.process_cpu_count() or 1
        self._path = resolve_existing_path(file)
        self._session, self._metadata = load_onnx_file(self._path, self._thread_count)
        names = [output.name for output in self._session.get_outputs()]
        self._output_names = [name for name in names if name != "version"]  # it is a scalar

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names."""
        return self._metadata.classes

    @property
    def version(self) -> int | None:
        """The version of the model that was exported. None for a file of an earlier release."""
        return self._metadata.version

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        top: int = 3,
        compute: float | None = None,
    ) -> list[PhotoPrediction | PredictionFailure]:
        """Classify images.

        Args:
            images: One or a list of: photo files, directories to search recursively, encoded bytes,
                binary file objects, PIL images, and RGB arrays of any size.
            top: The number of ranked classes to return for each image.
            compute: For a model with early exits, the budget of multiply-adds, as a fraction of
                the plain network's. The default is the threshold that the file was exported with.

        Returns:
            One entry for each image, in order. That of an unreadable image has the key "error".

        Raises:
            UserError: If an argument is invalid, or no image is readable.
        """
        model = self._create_image_model(compute)
        return predict_images(model, list_images(images), top, self._thread_count)

    def _create_image_model(self, compute: float | None) -> ImageModel:
        inputs = {}
        if compute is not None:
            inputs["threshold"] = np.array(self._find_threshold(compute), np.float32)
        run_batch = partial(self._run_batch, inputs)
        return ImageModel(self.classes, self._metadata.preprocess, self.version, run_batch)

    def _find_threshold(self, compute: float) -> float:
        thresholds = self._metadata.thresholds
        if not thresholds:
            raise UserError(
                f"{self._path} has no early exits, so `compute` has no effect. Omit it, or export "
                "a model that has exits."
            )
        for budget, threshold in reversed(thresholds):
            if budget <= compute + _BUDGET_TOLERANCE:
                return threshold
        raise UserError(
            f"`compute` is {compute}, but the smallest budget of {self._path} is "
            f"{thresholds[0][0]}. Give at least that."
        )

    def _run_batch(self, inputs: dict[str, np.ndarray], pixels: np.ndarray) -> list[ImageOutput]:
        values = run_in_batches(self._session, self._output_names, pixels, inputs)
        columns = dict(zip(self._output_names, values, strict=True))
        return [self._select_output(columns, row) for row in range(len(pixels))]

    def _select_output(self, columns: dict[str, np.ndarray], row: int) -> ImageOutput:
        return ImageOutput(
            probabilities=columns["confidence"][row],
            unknown=bool(columns["unknown"][row]),
            novelty=float(columns["novelty"][row]) if self._metadata.is_calibrated else None,
            compute=float(columns["compute"][row]) if "compute" in columns else None,
        )


def create_server(
    file: PathLike,
    options: ServerOptions | None = None,
    *,
    compute: float | None = None,
    threads: int | None = None,
) -> Server:
    """Return an HTTP server for an ONNX file, which it reloads whenever the file is replaced.

    The server is bound to its `url`. Its method `run` serves requests until `stop` is called or
    the process is interrupted.

    Args:
        file: As for `Classifier`.
        options: The address and the limits.
        compute: As for `Classifier.predict`.
        threads: As for `Classifier`.

    Raises:
        UserError: If the extra "serve" is missing, the file is unusable, or the address is in use.
    """
    check_serve_extra()
    from everlearn_runtime.serving.server import Server

    path = resolve_existing_path(file).absolute()

    def load_model() -> ImageModel:
        return Classifier(path, threads=threads)._create_image_model(compute)

    return Server(path, load_model, options or ServerOptions(), threads)
