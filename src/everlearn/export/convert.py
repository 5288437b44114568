"""Converting a predictor to a float or 8-bit ONNX model."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import onnx
import torch
from torch import Tensor

from everlearn.export.assembly import assemble_model
from everlearn.export.quantize import quantize_segments
from everlearn.export.session import create_session, encode_threshold, run_session
from everlearn.export.tracing import trace_predictor
from everlearn.export.verification import check_confidences
from everlearn.inference.predictor import Predictor

# Programs unpack `session.run(None, ...)` into these two, so further outputs are opt-in.
_DEFAULT_OUTPUT_COUNT = 2
_BUDGET_STEPS = 100  # for each unit of compute, in the metadata "thresholds"


def convert_predictor(predictor: Predictor, samples: Tensor, int8: bool) -> onnx.ModelProto:
    """Return the ONNX model of `predictor`, in which by default no image exits early.

    Args:
        predictor: A float32 predictor on the CPU.
        samples: uint8 images for tracing, verification and calibration. None is stored.
        int8: Whether to quantize the backbone.

    Raises:
        UserError: If tracing fails, or the float graph's confidences differ from torch's.
    """
    # Predict first: tracing would fill the predictor's empty caches with fake tensors.
    batches = [samples[:1], samples[-3:]]
    expected = [predictor.predict(batch).probabilities for batch in batches]
    with _suppress_logs():
        traced = trace_predictor(predictor, samples[:2])
        model = assemble_model(traced, predictor.mirrored)
        session = create_session(model)
        for batch, confidences in zip(batches, expected, strict=True):
            (actual,) = session.run(["confidence"], {"pixels": batch.numpy()})
            check_confidences(torch.from_numpy(actual), confidences)
        if int8:
            traced = traced._replace(segments=quantize_segments(traced.segments, samples))
            model = assemble_model(traced, predictor.mirrored)
    return model


def calibrate_on_graph(model: onnx.ModelProto, predictor: Predictor, pixels: Tensor) -> Predictor:
    """Return `predictor`, with thresholds to be chosen from its `model`'s logits for `pixels`."""
    session = create_session(model, ["exit_logits"])
    (logits,) = run_session(session, ["exit_logits"], pixels, encode_threshold(math.inf))
    mirrored_logits = None
    if predictor.mirrored:
        (mirrored_logits,) = run_session(session, ["exit_logits"], pixels, encode_threshold(None))
    return replace(predictor, policy=predictor.refit_policy(logits, mirrored_logits))


def set_default_threshold(model: onnx.ModelProto, threshold: float | None) -> None:
    """Make `threshold` the value that `model` uses if its input "threshold" is not fed."""
    (initializer,) = (tensor for tensor in model.graph.initializer if tensor.name == "threshold")
    initializer.CopyFrom(onnx.numpy_helper.from_array(encode_threshold(threshold), "threshold"))


def finalize_model(
    model: onnx.ModelProto,
    predictor: Predictor,
    version: int,
    preprocess: Mapping[str, object],
    all_outputs: bool,
) -> None:
    """Add the version and the metadata to a result of `convert_predictor`.

    Args:
        model: It is changed in place.
        predictor: The predictor that was converted, whose policy gives the table of thresholds.
        version: The version of the model directory.
        preprocess: The description of the input.
        all_outputs: Whether to declare more outputs than "confidence" and "unknown".
    """
    graph = model.graph
    graph.node.append(onnx.helper.make_node("Constant", [], ["version"], value_int=version))
    graph.output.append(onnx.helper.make_tensor_value_info("version", onnx.TensorProto.INT64, []))
    metadata: dict[str, object] = {"classes": predictor.label_map.classes}
    if predictor.network.exit_count > 1:
        metadata["thresholds"] = _tabulate_thresholds(predictor)
    metadata["version"] = version
    metadata["calibrated"] = predictor.calibration is not None
    if not all_outputs:
        undeclared = graph.output[_DEFAULT_OUTPUT_COUNT:]
        metadata["undeclared_outputs"] = [output.name for output in undeclared]
        del graph.output[_DEFAULT_OUTPUT_COUNT:]
    metadata["preprocess"] = preprocess  # last: an export is recognized by the end of its file
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})


def _tabulate_thresholds(predictor: Predictor) -> list[tuple[float, float]]:
    """Return pairs of a compute budget and its threshold, from the first exit to the last."""
    first_step = math.ceil(predictor.costs[0] * _BUDGET_STEPS)
    last_step = math.ceil(predictor.costs[-1] * _BUDGET_STEPS)
    budgets = [step / _BUDGET_STEPS for step in range(first_step, last_step + 1)]
    return [
        (budget, float(encode_threshold(predictor.get_threshold(budget)))) for budget in budgets
    ]


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """Suppress the exporter's warnings, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
