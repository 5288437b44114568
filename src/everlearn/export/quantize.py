"""Static 8-bit quantization of an ONNX backbone. The heads stay float: they amplify error.

Every scale is a constant, so an image's result does not depend on the rest of its batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from torch import Tensor

from everlearn.export.activations import Activation, ChannelStatistics, collect_statistics
from everlearn.export.rewriting import rewrite_graph
from everlearn.export.scales import ActivationScale, fit_output_scale, quantize_layer

_ONNXRUNTIME_DOMAIN = "com.microsoft"
_MIN_INPUT_CHANNELS = 8  # stems and depthwise convolutions are as fast in float, and sensitive
_CHANNEL_AXES = {"Conv": 1, "MatMul": -1}

_Statistics = Mapping[Activation, ChannelStatistics]


def quantize_segments(segments: Sequence[onnx.ModelProto], pixels: Tensor) -> list[onnx.ModelProto]:
    """Return the segments with 8-bit linear and convolutional layers.

    Args:
        segments: The `segments` of a `TracedPredictor`. They are not changed.
        pixels: uint8 images from which the activations' ranges and means are measured.
    """
    models = [ir.from_proto(segment) for segment in segments]
    layers = [[node for node in model.graph if _is_quantizable(node)] for model in models]
    activations = [
        [activation for node in nodes for activation in _list_activations(node)] for nodes in layers
    ]
    statistics = collect_statistics(segments, activations, pixels)
    for model, nodes, segment_statistics in zip(models, layers, statistics, strict=True):
        # In reverse, so that a layer's input still has its name when the layer is replaced.
        for node in reversed(nodes):
            _replace_layer(model.graph, node, segment_statistics)
        for node in model.graph:
            if node.op_type == "Gelu":  # almost twice as fast, and within 0.0005
                node.attributes.add(ir.AttrString("approximate", "tanh"))
        model.graph.opset_imports[_ONNXRUNTIME_DOMAIN] = 1
        rewrite_graph(model)
    return [ir.to_proto(model) for model in models]


def _is_constant(value: Any) -> bool:
    return value.const_value is not None


def _is_quantizable(node: Any) -> bool:
    if node.op_type not in _CHANNEL_AXES or not all(map(_is_constant, node.inputs[1:])):
        return False
    weight_shape = node.inputs[1].const_value.shape
    if node.op_type == "Conv":
        is_supported = len(weight_shape) == 4
        channel_count = weight_shape[1]
    else:  # the input of a head has two axes
        is_supported = len(weight_shape) == 2 and len(node.inputs[0].shape or ()) > 2
        channel_count = weight_shape[0]
    return is_supported and channel_count >= _MIN_INPUT_CHANNELS and channel_count % 2 == 0


def _list_activations(node: Any) -> list[Activation]:
    """Return the activations that the quantized `node` needs as uint8."""
    values = [node.inputs[0], node.outputs[0]] if node.op_type == "Conv" else [node.inputs[0]]
    return [(value.name, _CHANNEL_AXES[node.op_type]) for value in values]


class _LayerBuilder:
    """Collects the nodes that replace one layer, and gives their values unique names."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = graph
        self.prefix = prefix
        self.nodes: list[ir.Node] = []

    def add_node(self, op_type: str, *inputs: Any, **options: Any) -> ir.Value:
        """Add a node, and return its output. NumPy `inputs` become initializers."""
        name = f"{self.prefix}_int8_{len(self.nodes)}"
        values = []
        for index, value in enumerate(inputs):
            if isinstance(value, np.ndarray | np.generic):
                value = ir.Value(name=f"{name}_{index}", const_value=ir.tensor(np.asarray(value)))
                self.graph.register_initializer(value)
            values.append(value)
        self.nodes.append(ir.node(op_type, values, outputs=[ir.Value(name=name)], **options))
        return self.nodes[-1].outputs[0]

    def quantize_input(self, x: ir.Value, scale: ActivationScale, shape: Sequence[int]) -> ir.Value:
        """Return `x` as uint8. `shape` broadcasts a vector along its channel axis."""
        # QuantizeLinear with a step for each channel is 30 times slower than these two nodes.
        x = self.add_node("Mul", x, 1 / scale.channel_divisors.reshape(shape))
        return self.add_node("QuantizeLinear", x, scale.step, scale.zero_point)


def _replace_layer(graph: ir.Graph, node: Any, statistics: _Statistics) -> None:
    builder = _LayerBuilder(graph, node.outputs[0].name)
    node_statistics = [statistics[activation] for activation in _list_activations(node)]
    build_layer = _build_convolution if node.op_type == "Conv" else _build_linear_layer
    replaced_nodes = build_layer(builder, node, *node_statistics)
    last_node = replaced_nodes[-1]
    ir.convenience.replace_nodes_and_values(
        graph,
        last_node,
        replaced_nodes,
        builder.nodes,
        last_node.outputs,
        builder.nodes[-1].outputs,
    )


def _find_only_consumer(node: Any, op_type: str) -> Any:
    """Return the only node that reads the output of `node`, if it is an `op_type`."""
    (output,) = node.outputs
    consumers = output.consumers()
    is_match = len(consumers) == 1 and consumers[0].op_type == op_type
    return consumers[0] if is_match and not output.is_graph_output() else None


def _build_linear_layer(builder: _LayerBuilder, node: Any, inputs: ChannelStatistics) -> list[Any]:
    """Add the 8-bit equivalent of the MatMul `node`, and return the nodes that it replaces."""
    weight = node.inputs[1].const_value.numpy()
    bias = np.zeros(weight.shape[1], np.float32)
    replaced_nodes = [node]
    addition = _find_only_consumer(node, "Add")
    addend = addition.inputs[1].const_value if addition else None
    if addend is not None and addend.shape == bias.shape:
        bias = addend.numpy()
        replaced_nodes.append(addition)
    layer = quantize_layer(weight.T[None, :, :, None], bias, inputs)
    builder.add_node(
        "MatMulIntegerToFloat",
        builder.quantize_input(node.inputs[0], layer.input_scale, [-1]),
        layer.weight[0, :, :, 0].T,
        layer.input_scale.step,
        layer.weight_steps,
        layer.input_scale.zero_point,
        None,
        layer.bias,
        domain=_ONNXRUNTIME_DOMAIN,
    )
    return replaced_nodes


def _build_convolution(
    builder: _LayerBuilder, node: Any, inputs: ChannelStatistics, outputs: ChannelStatistics
) -> list[Any]:
    """Add the 8-bit equivalent of the Conv `node`, and return the nodes that it replaces."""
    weight = node.inputs[1].const_value.numpy()
    bias = np.zeros(len(weight), np.float32)
    if len(node.inputs) > 2:
        bias = node.inputs[2].const_value.numpy()
    replaced_nodes = [node]
    activation = _find_only_consumer(node, "Relu")
    if activation:  # a uint8 output with the zero point 0 is rectified already
        outputs = outputs._replace(minimum=np.zeros_like(outputs.minimum))
        replaced_nodes.append(activation)

    group_count = node.attributes.get_int("group", 1)
    grouped_shape = (group_count, len(weight) // group_count, weight.shape[1], -1)
    layer = quantize_layer(weight.reshape(grouped_shape), bias, inputs)
    output_scale = fit_output_scale(outputs)
    x = builder.add_node(
        "QLinearConv",
        builder.quantize_input(node.inputs[0], layer.input_scale, [-1, 1, 1]),
        layer.input_scale.step,
        layer.input_scale.zero_point,
        layer.weight.reshape(weight.shape),
        layer.weight_steps / output_scale.channel_divisors,
        np.int8(0),
        output_scale.step,
        output_scale.zero_point,
        np.round(layer.bias / layer.weight_steps / layer.input_scale.step).astype(np.int32),
        attributes=dict(node.attributes),
    )
    x = builder.add_node("DequantizeLinear", x, output_scale.step, output_scale.zero_point)
    builder.add_node("Mul", x, output_scale.channel_divisors.reshape(-1, 1, 1))
    return replaced_nodes
