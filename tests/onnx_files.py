"""A tiny ONNX file with the interface of an export, which takes no time to build."""

import json

import numpy as np
import onnx
import onnx.parser

from everlearn_runtime.decoding.decode import Preprocess

CLASSES = ["red", "green", "blue"]
# An image's class is its strongest channel. Its `compute` is the exit threshold, up to 1.
_GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
colors (uint8[N, H, W, 3] pixels, float threshold) => (float[N, 3] confidence, bool[N] unknown)
<float threshold = {1}, float scale = {40}, float limit = {3}, float zero = {0},
 int64[2] spatial_axes = {1, 2}, int64[1] class_axis = {1}>
{
    values = Cast <to = 1> (pixels)
    means = ReduceMean <keepdims = 0> (values, spatial_axes)
    logits = Div (means, scale)
    confidence = Softmax (logits)
    largest = ReduceMax <keepdims = 0> (logits, class_axis)
    novelty = Sub (limit, largest)
    unknown = Greater (novelty, zero)
    zeros = Mul (novelty, zero)
    compute = Add (zeros, threshold)
}
"""


def write_onnx_file(path, version=1, side=16, **metadata):
    """Write the file to `path`. A `metadata` value of None removes that key."""
    entries = {
        "classes": CLASSES,
        "version": version,
        "calibrated": True,
        "thresholds": [[0.5, 0.25], [0.6, 0.75]],
        "undeclared_outputs": ["novelty", "compute"],
        "preprocess": Preprocess((side, side)).to_dict(),
    }
    entries |= metadata
    model = onnx.parser.parse_model(_GRAPH.replace("H, W", f"{side}, {side}"))
    onnx.helper.set_model_props(
        model, {key: json.dumps(value) for key, value in entries.items() if value is not None}
    )
    path.write_bytes(model.SerializeToString())
    return path


def make_color_pixels(name, height=30, width=40):
    """Return an image of the class `name`."""
    pixels = np.full((height, width, 3), 40, np.uint8)
    pixels[..., CLASSES.index(name)] = 200
    return pixels
