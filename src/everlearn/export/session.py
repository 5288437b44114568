"""Running an ONNX model in onnxruntime."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from everlearn_runtime import onnx_file

# No confidence reaches it. Unlike infinity, it does not turn on the mirror image.
_UNREACHABLE_THRESHOLD = 2.0


def create_session(model: onnx.ModelProto, extra_outputs: Iterable[str] = ()) -> Any:
    """Return an onnxruntime session that runs `model` on the CPU, with torch's thread count.

    Args:
        model: It is not changed.
        extra_outputs: The names of further values that the session can return.
    """
    declared = {output.name for output in model.graph.output}
    names = [name for name in dict.fromkeys(extra_outputs) if name not in declared]
    extension = onnx.ModelProto()
    extension.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    # Protobuf merges concatenated messages, which saves a copy of the weights.
    content = model.SerializeToString() + extension.SerializeToString()
    return onnx_file.create_session(content, torch.get_num_threads())


def encode_threshold(threshold: float | None) -> np.ndarray:
    """Return the graph's input "threshold" for the argument `threshold` of `Predictor.predict`."""
    if threshold is None:
        return np.array(math.inf, np.float32)
    return np.array(min(threshold, _UNREACHABLE_THRESHOLD), np.float32)


def run_session(
    session: Any, output_names: Sequence[str], pixels: Tensor, threshold: np.ndarray | None = None
) -> list[Tensor]:
    """Return outputs of an exported model for many images.

    Args:
        session: The model's session.
        output_names: Values that have a row for each image.
        pixels: uint8 images (N, height, width, 3).
        threshold: A result of `encode_threshold`. None selects the model's default.
    """
    inputs = {} if threshold is None else {"threshold": threshold}
    outputs = onnx_file.run_in_batches(session, output_names, pixels.numpy(), inputs)
    return [torch.from_numpy(output) for output in outputs]
