"""Tracing a predictor to ONNX: one model for each segment, and one for the outputs."""

import math
from itertools import chain
from typing import NamedTuple

import onnx
import onnx.utils
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.errors import UserError
from everlearn.export.rewriting import rewrite_graph
from everlearn.inference.mirroring import blend_logits
from everlearn.inference.predictor import Prediction, Predictor
from everlearn.nn.routing import apply_fallback, compute_confidence

OPSET_VERSION = 20
PREDICTION_NAMES = ("confidence", "unknown", "novelty", "exit", "compute")
_SELECTION_INPUT_NAMES = ("routed_logits",)
_BLENDING_INPUT_NAMES = ("first_logits", "flipped_logits", "flip_weights")
_POSTPROCESSING_INPUT_NAMES = ("exit_logits", "depth", "is_flipped")
_PART_INPUT_NAMES = (_SELECTION_INPUT_NAMES, _BLENDING_INPUT_NAMES, _POSTPROCESSING_INPUT_NAMES)


class TracedPredictor(NamedTuple):
    """The parts of a predictor, which have no control flow and a dynamic batch size.

    Attributes:
        segments: Segment k maps "input_k" to "logits_k" and "depth_k". The logits are uncorrected,
            (image, exit, output), and zero for the other exits. All segments but the last also
            give "output_k", the next one's input, and the mask "remains_k" for "threshold".
        flip_selection: Maps one pass's "routed_logits" and "threshold" to "routed_weights", the
            weight of each flipped image. It is 0 at a finite threshold.
        flip_blending: Maps "first_logits", "flipped_logits" and "flip_weights" to "mean_logits".
        postprocessing: Maps "exit_logits", "depth" and "is_flipped" to `PREDICTION_NAMES`.
    """

    segments: list[onnx.ModelProto]
    flip_selection: onnx.ModelProto
    flip_blending: onnx.ModelProto
    postprocessing: onnx.ModelProto


class PredictorModule(nn.Module):
    """Runs all parts of a predictor on independent inputs, so that one trace captures them."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.network = predictor.network
        self.predictor = predictor
        self.costs = torch.tensor(predictor.costs)

    def forward(
        self, segment_inputs: list[Tensor], part_inputs: list[list[Tensor]], threshold: Tensor
    ) -> list[Tensor]:
        selection_inputs, blending_inputs, postprocessing_inputs = part_inputs
        outputs = []
        for exit_index, x in enumerate(segment_inputs):
            outputs += self.run_segment(exit_index, x, threshold)
        weights = self.predictor.compute_flip_weights(*selection_inputs)
        return [
            *outputs,
            weights.where(threshold == math.inf, 0),
            blend_logits(*blending_inputs),
            *self.postprocess_logits(*postprocessing_inputs),
        ]

    def run_segment(self, exit_index: int, x: Tensor, threshold: Tensor) -> list[Tensor]:
        """Return the outputs of one of `TracedPredictor.segments`."""
        x = self.network.forward_segment(exit_index, x)
        logits = self.network.forward_head(exit_index, x).logits
        deeper_count = self.network.exit_count - 1 - exit_index
        padded_logits = F.pad(logits[:, None], (0, 0, exit_index, deeper_count))
        depth = torch.full((x.shape[0],), exit_index)
        if not deeper_count:
            return [padded_logits, depth]
        corrected = self.predictor.correct_logits(logits, exit_index)
        confidence = compute_confidence(corrected, self.predictor.exit_policy.measure)
        return [padded_logits, depth, x, ~(confidence >= threshold)]

    def postprocess_logits(
        self, exit_logits: Tensor, depth: Tensor, is_flipped: Tensor
    ) -> list[Tensor]:
        """Return the outputs of `TracedPredictor.postprocessing`."""
        predictor = self.predictor
        corrected = predictor.correct_logits(exit_logits)
        logits, exit_index = apply_fallback(corrected, predictor.fallback)
        if self.network.exit_count > 1:
            is_early = depth < self.network.exit_count - 1
            early_logits = corrected[torch.arange(depth.shape[0]), depth]
            logits = early_logits.where(is_early[:, None], logits)
            exit_index = depth.where(is_early, exit_index)
        prediction = Prediction(
            predictor.label_map.classes, logits, exit_index, depth, 1, predictor.calibration
        )
        cost = self.costs[depth]
        cost = torch.where(is_flipped, 2 * cost, cost)
        return [prediction.probabilities, prediction.unknown, prediction.novelty, exit_index, cost]


def trace_predictor(predictor: Predictor, pixels: Tensor) -> TracedPredictor:
    """Return the parts of `predictor` as ONNX models.

    Args:
        predictor: A float32 predictor on the CPU.
        pixels: At least two uint8 images, (N, height, width, 3).

    Raises:
        UserError: If torch cannot export the network.
    """
    exit_count = predictor.network.exit_count
    input_names = [f"input_{index}" for index in range(exit_count)]
    output_names = []  # of each segment
    for index in range(exit_count):
        names = [f"logits_{index}", f"depth_{index}"]
        if index < exit_count - 1:
            names += [f"output_{index}", f"remains_{index}"]
        output_names.append(names)

    segment_shapes = [{0: torch.export.Dim(f"N{index}")} for index in range(exit_count)]
    # With a shared batch dimension, a part could read its size from another part's input.
    part_shapes = [
        [{0: torch.export.Dim(f"M{index}")}] * len(names)
        for index, names in enumerate(_PART_INPUT_NAMES)
    ]
    try:
        program = torch.onnx.export(
            PredictorModule(predictor).eval().requires_grad_(False),
            _create_example_inputs(predictor, pixels),
            input_names=[*input_names, *chain(*_PART_INPUT_NAMES), "threshold"],
            output_names=[
                *chain(*output_names),
                "routed_weights",
                "mean_logits",
                *PREDICTION_NAMES,
            ],
            dynamic_shapes=(segment_shapes, part_shapes, None),
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise UserError(
            f"torch cannot export this network ({cause}). Upgrade torch, or use another backbone."
        ) from None
    assert program
    rewrite_graph(program.model)
    model = program.model_proto
    graph = model.graph
    for element in (
        *graph.node,
        *graph.value_info,
        *graph.input,
        *graph.output,
        *graph.initializer,
    ):
        del element.metadata_props[:]  # stack traces, which contain local paths

    extractor = onnx.utils.Extractor(model)
    segments = [
        extractor.extract_model([input_name, "threshold"], names)
        for input_name, names in zip(input_names, output_names, strict=True)
    ]
    return TracedPredictor(
        segments=segments,
        flip_selection=extractor.extract_model(
            [*_SELECTION_INPUT_NAMES, "threshold"], ["routed_weights"]
        ),
        flip_blending=extractor.extract_model(list(_BLENDING_INPUT_NAMES), ["mean_logits"]),
        postprocessing=extractor.extract_model(
            list(_POSTPROCESSING_INPUT_NAMES), list(PREDICTION_NAMES)
        ),
    )


@torch.no_grad()
def _create_example_inputs(
    predictor: Predictor, pixels: Tensor
) -> tuple[list[Tensor], list[list[Tensor]], Tensor]:
    """Return arguments for `PredictorModule.forward`."""
    network = predictor.network
    segment_inputs = [pixels]
    for exit_index in range(network.exit_count - 1):
        segment_inputs.append(network.forward_segment(exit_index, segment_inputs[-1]))
    logits = torch.zeros(len(pixels), network.exit_count, len(predictor.label_map.outputs))
    column = torch.zeros(len(pixels))
    part_inputs = [  # the tracer would merge inputs that are the same tensor
        [logits.clone()],
        [logits.clone(), logits.clone(), column],
        [logits.clone(), column.long(), column.bool()],
    ]
    return segment_inputs, part_inputs, torch.tensor(math.inf)
