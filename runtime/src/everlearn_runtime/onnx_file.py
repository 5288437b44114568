"""Loading an ONNX file that `everlearn export` wrote."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.errors import UserError
from everlearn_runtime.onnx_reader import WEIGHTS_LOCATION, OnnxReader

_MAX_FILE_BYTES = 2**31  # protobuf's limit
_METADATA_TAIL_BYTES = 4096
_PIXELS_PER_BATCH = 2 * 224 * 224  # a larger batch's activations do not fit in the CPU's cache
# A plain export declares two outputs. With this metadata key, its graph also computes the others.
_UNDECLARED_OUTPUTS_KEY = b"undeclared_outputs"
_UNDECLARED_OUTPUTS = ("novelty", "compute")
_REMEDY = "Give a file that `everlearn export` wrote."


@dataclass(frozen=True)
class FileMetadata:
    """What an exported file says about its model.

    Attributes:
        classes: The class names, in the order of the output "confidence".
        preprocess: How an image is resized to the input "pixels".
        version: The model's version. None in a file of an earlier release.
        is_calibrated: Whether the output "novelty" has a meaning.
        thresholds: With early exits, the exit threshold for each compute budget, ascending.
    """

    classes: tuple[str, ...]
    preprocess: Preprocess
    version: int | None
    is_calibrated: bool
    thresholds: list[tuple[float, float]]


def load_onnx_file(path: Path, thread_count: int) -> tuple[Any, FileMetadata]:
    """Return an onnxruntime session for the file at `path`, and the file's metadata.

    Raises:
        UserError: If the file is missing or damaged, or everlearn did not write it.
    """
    reader = _read_file(path)
    try:
        session = create_session(reader.content, thread_count, reader.weights)
    except Exception as error:  # onnxruntime's exceptions have no common base class
        cause = " ".join(str(error).split())
        raise UserError(
            f"onnxruntime {onnxruntime.__version__} cannot load {path} ({cause}). {_REMEDY} "
            "If it is one, copy it again, or upgrade onnxruntime."
        ) from None
    try:
        return session, _parse_metadata(session.get_modelmeta().custom_metadata_map)
    except KeyError, TypeError, ValueError:
        raise UserError(
            f"{path} lacks valid metadata for its classes and preprocessing. {_REMEDY}"
        ) from None


def create_session(content: bytes, thread_count: int, weights: np.ndarray | None = None) -> Any:
    """Return an onnxruntime session that runs the serialized model `content` on the CPU.

    Args:
        content: The model.
        thread_count: The number of threads within an operator.
        weights: The buffer of an `OnnxReader`, if `content` references one.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count
    # Spinning idle threads would compete with the other threads of the process for the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if weights is not None:
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        options.add_external_initializers_from_files_in_memory(
            [WEIGHTS_LOCATION], [weights], [len(weights)]
        )
    session = onnxruntime.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    session._model_bytes = None  # a copy that only the fallback reads
    session._everlearn_weights = weights  # the session points into this buffer, and does not own it
    return session


def run_in_batches(
    session: Any, output_names: Sequence[str], pixels: np.ndarray, inputs: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Return outputs of an exported model for any number of images.

    Args:
        session: The model's session.
        output_names: Values that have a row for each image.
        pixels: uint8 images (N, height, width, 3).
        inputs: The graph's other inputs, which are the same for every batch.
    """
    batch_size = max(1, _PIXELS_PER_BATCH // math.prod(pixels.shape[1:3]))
    results = [
        session.run(output_names, {"pixels": pixels[start : start + batch_size], **inputs})
        for start in range(0, len(pixels), batch_size)
    ]
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def _read_file(path: Path) -> OnnxReader:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Export a model with `everlearn export` first.")
    try:
        if path.stat().st_size >= _MAX_FILE_BYTES:
            raise UserError(f"{path} is over the ONNX limit of 2 GiB. {_REMEDY}")
        with path.open("rb") as file:
            reader = OnnxReader(file)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). {_REMEDY}") from None
    except ValueError as error:
        raise UserError(f"The runtime cannot load {path}: {error}. {_REMEDY}") from None
    if _UNDECLARED_OUTPUTS_KEY in reader.content[-_METADATA_TAIL_BYTES:]:
        for name in _UNDECLARED_OUTPUTS:
            reader.declare_output(name)
    return reader


def _parse_metadata(entries: Mapping[str, str]) -> FileMetadata:
    steps = json.loads(entries["preprocess"])
    size = (steps["height"], steps["width"])
    thresholds = json.loads(entries.get("thresholds", "[]"))
    return FileMetadata(
        classes=tuple(json.loads(entries["classes"])),
        preprocess=Preprocess(
            size, steps["crop"], steps.get("fit", "crop"), steps["interpolation"]
        ),
        version=json.loads(entries.get("version", "null")),
        is_calibrated=json.loads(entries.get("calibrated", "false")),
        thresholds=[(budget, threshold) for budget, threshold in thresholds],
    )
