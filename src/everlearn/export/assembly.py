"""Joining a predictor's traced parts into one graph, in which confident rows exit early."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from everlearn.export.session import encode_threshold
from everlearn.export.tracing import TracedPredictor

_IR_VERSION = 9  # the oldest that has the traced opset

# A Loop runs the segments on the batch, and then on the flipped images that have a weight, if there
# are any. So the file has each weight once. The results of both passes are concatenated.
_LOOP_START = """
loop_start () => (max_pass_count, has_images, no_logits, no_depth, no_weights) {{
    max_pass_count = Constant <value_int = 2> ()
    has_images = Constant <value = bool {{1}}> ()
    no_logits = Constant <value = float[0, {exit_count}, {output_count}] {{}}> ()
    no_depth = Constant <value = int64[0] {{}}> ()
    no_weights = Constant <value = float[0] {{}}> ()
}}"""
_LOOP_BODY = """
run_pass (
    int64 pass_index, bool is_running, float[?, ?, ?] earlier_logits, int64[?] earlier_depth,
    float[?] earlier_weights
) => (
    bool has_flips, float[?, ?, ?] pass_logits, int64[?] pass_depth, float[?] pass_weights
) {}"""
_FINISH_PASS = """
finish_pass (
    input_0, routed_logits, routed_depth, routed_weights, earlier_logits, earlier_depth,
    earlier_weights
) => (has_flips, pass_logits, pass_depth, pass_weights, next_images) {
    pass_logits = Concat <axis = 0> (earlier_logits, routed_logits)
    pass_depth = Concat <axis = 0> (earlier_depth, routed_depth)
    pass_weights = Concat <axis = 0> (earlier_weights, routed_weights)
    zero = Constant <value_float = 0.0> ()
    has_weight = Greater (routed_weights, zero)
    coordinates = NonZero (has_weight)
    rows = Transpose (coordinates)
    selected = GatherND (input_0, rows)
    width_axis = Constant <value_ints = [2]> ()
    minus_one = Constant <value_ints = [-1]> ()
    before_first = Constant <value_ints = [-2147483647]> ()
    next_images = Slice (selected, minus_one, before_first, width_axis, minus_one)
    row_count = Size (rows)
    has_flips = Cast <to = 9> (row_count)
}"""
# An image that was not flipped has its first logits in "flipped_logits" too.
_SPLIT_PASSES = """
split_passes (pixels, both_logits, both_depth, both_weights) => (
    first_logits, flipped_logits, flip_weights, depth, is_flipped
) {
    start = Constant <value_ints = [0]> ()
    end = Constant <value_ints = [2147483647]> ()
    row_count = Shape <end = 1> (pixels)
    first_logits = Slice (both_logits, start, row_count)
    second_logits = Slice (both_logits, row_count, end)
    flip_weights = Slice (both_weights, start, row_count)
    depth = Slice (both_depth, start, row_count)
    zero = Constant <value_float = 0.0> ()
    is_flipped = Greater (flip_weights, zero)
    coordinates = NonZero (is_flipped)
    rows = Transpose (coordinates)
    flipped_logits = ScatterND (first_logits, rows, second_logits)
}"""
_NO_FLIPS = """
no_flips (depth) => (is_flipped) {
    shape = Shape (depth)
    is_flipped = ConstantOfShape <value = bool[1] {0}> (shape)
}"""
# "rows_k" has the indices in the whole batch of the rows that remain after segment k.
_SELECT_ROWS = """
select_rows (output_{index}, remains_{index}, {rows}) => (features_{index}, rows_{index}) {{
    coordinates = NonZero (remains_{index})
    indices = Transpose (coordinates)
    features_{index} = GatherND (output_{index}, indices)
    rows_{index} = GatherND ({rows}, indices)
}}"""
_LIST_ROWS = """
list_rows (remains_0) => (all_rows) {
    row_count = Size (remains_0)
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    column_axis = Constant <value_ints = [1]> ()
    indices = Range (zero, row_count, one)
    all_rows = Unsqueeze (indices, column_axis)
}"""


def assemble_model(traced: TracedPredictor, mirrored: bool) -> onnx.ModelProto:
    """Return one model with the input "pixels", and with early exits also "threshold".

    That is infinite by default. The outputs are those of `traced.postprocessing`.

    Args:
        traced: The parts. They are not changed.
        mirrored: Whether, at an infinite threshold, `traced.flip_selection` applies.
    """
    first_input, threshold_input = traced.segments[0].graph.input
    threshold = onnx.numpy_helper.from_array(encode_threshold(None), "threshold")
    graph = GraphProto(name="everlearn", initializer=[threshold])
    graph.input.add(name="pixels", type=first_input.type)
    if len(traced.segments) > 1:
        graph.input.append(threshold_input)

    if mirrored:
        _append_mirrored_passes(graph, traced)
    else:
        _append_aliases(graph, {"input_0": "pixels"})
        _append_segments(graph, traced.segments)
        _append_aliases(graph, {"exit_logits": "routed_logits", "depth": "routed_depth"})
        _append_graph(graph, onnx.parser.parse_graph(_NO_FLIPS), "no_flips")
    _append_graph(graph, traced.postprocessing.graph, "postprocessing")

    graph.output.extend(traced.postprocessing.graph.output)
    for value in (graph.input[0], *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    return helper.make_model(
        graph,
        producer_name="everlearn",
        ir_version=_IR_VERSION,
        opset_imports=traced.segments[0].opset_import,
    )


def _append_mirrored_passes(graph: GraphProto, traced: TracedPredictor) -> None:
    """Append the Loop over both passes, and define "exit_logits", "depth" and "is_flipped"."""
    body = onnx.parser.parse_graph(_LOOP_BODY)
    images = traced.segments[0].graph.input[0]
    body.input.append(images)
    body.output.add(name="next_images", type=images.type)
    body.output[-1].type.tensor_type.shape.dim[0].dim_param = "flipped_count"
    _append_segments(body, traced.segments)
    _append_graph(body, traced.flip_selection.graph, "flip_selection")
    _append_graph(body, onnx.parser.parse_graph(_FINISH_PASS), "finish_pass")

    logit_dimensions = traced.flip_selection.graph.input[0].type.tensor_type.shape.dim
    start_text = _LOOP_START.format(
        exit_count=logit_dimensions[1].dim_value, output_count=logit_dimensions[2].dim_value
    )
    start = onnx.parser.parse_graph(start_text)
    _append_graph(graph, start, "loop_start")
    loop_inputs = [*(output.name for output in start.output), "pixels"]
    loop_outputs = ["both_logits", "both_depth", "both_weights", "unused_images"]
    graph.node.append(helper.make_node("Loop", loop_inputs, loop_outputs, body=body))
    _append_graph(graph, onnx.parser.parse_graph(_SPLIT_PASSES), "split_passes")
    _append_graph(graph, traced.flip_blending.graph, "flip_blending")
    _append_aliases(graph, {"exit_logits": "mean_logits"})


def _append_segments(graph: GraphProto, segments: Sequence[onnx.ModelProto]) -> None:
    """Append the first segment, and for each further one an If that runs it on the remaining rows.

    For each row of "input_0", "routed_logits" has the logits of the exits that ran, and
    "routed_depth" the index of the last of them. The Ifs are not nested, because onnxruntime
    copies a branch's weights once for each level while it loads the model.
    """
    _append_graph(graph, segments[0].graph, "segment_0")
    state = {"logits": "logits_0", "depth": "depth_0"}
    if len(segments) > 1:
        _append_graph(graph, onnx.parser.parse_graph(_LIST_ROWS), "list_rows")
        state |= _append_row_selection(graph, 0, "all_rows")
    for index in range(1, len(segments)):
        is_last = index == len(segments) - 1
        state = _append_conditional_segment(graph, segments[index].graph, index, is_last, state)
    _append_aliases(graph, {"routed_logits": state["logits"], "routed_depth": state["depth"]})


def _append_row_selection(graph: GraphProto, index: int, rows: str) -> dict[str, str]:
    """Select those of `rows` that remain after segment `index`. Return the results' names."""
    text = _SELECT_ROWS.format(index=index, rows=rows)
    _append_graph(graph, onnx.parser.parse_graph(text), f"select_rows_{index}")
    return {"features": f"features_{index}", "rows": f"rows_{index}"}


def _append_conditional_segment(
    graph: GraphProto, segment: GraphProto, index: int, is_last: bool, state: Mapping[str, str]
) -> dict[str, str]:
    """Append an If that runs `segment` unless no row remains, and return the state after it.

    A state names the whole batch's "logits" and "depth" and, before the last segment, the
    remaining "rows" and their "features".
    """
    rows = state["rows"]
    run_branch = GraphProto(name=f"run_{index}")
    _append_aliases(run_branch, {f"input_{index}": state["features"]})
    run_branch.value_info.append(segment.input[0])  # the If before it hides the shape
    _append_graph(run_branch, segment, f"segment_{index}")
    results = {"logits": f"merged_logits_{index}", "depth": f"merged_depth_{index}"}
    logits_inputs = [state["logits"], rows, f"logits_{index}"]
    _append_node(run_branch, "ScatterND", logits_inputs, results["logits"], reduction="add")
    _append_node(
        run_branch, "ScatterND", [state["depth"], rows, f"depth_{index}"], results["depth"]
    )
    if not is_last:
        results |= _append_row_selection(run_branch, index, rows)
    run_branch.output.extend(ValueInfoProto(name=name) for name in results.values())
    _move_matrix_weights(run_branch, graph)

    skip_branch = GraphProto(name=f"skip_{index}")
    unchanged = {f"unchanged_{key}_{index}": state[key] for key in results}
    _append_aliases(skip_branch, unchanged)
    skip_branch.output.extend(ValueInfoProto(name=name) for name in unchanged)

    _append_node(graph, "Size", [rows], f"row_count_{index}")
    _append_node(graph, "Cast", [f"row_count_{index}"], f"has_rows_{index}", to=TensorProto.BOOL)
    next_state = {key: f"{key}_after_{index}" for key in results}
    graph.node.append(
        helper.make_node(
            "If",
            [f"has_rows_{index}"],
            list(next_state.values()),
            then_branch=run_branch,
            else_branch=skip_branch,
        )
    )
    return next_state


def _move_matrix_weights(branch: GraphProto, graph: GraphProto) -> None:
    """Move the weights of `branch`'s matrix products to `graph`, where they load without a copy.

    A convolution's weights stay, because onnxruntime reorders only those of the same graph.
    """
    names = {node.input[1] for node in branch.node if node.op_type in ("Gemm", "MatMul")}
    for index in reversed(range(len(branch.initializer))):
        if branch.initializer[index].name in names:
            graph.initializer.append(branch.initializer.pop(index))


def _append_node(
    graph: GraphProto, op_type: str, inputs: Sequence[str], output: str, **attributes: Any
) -> None:
    graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))


def _append_aliases(graph: GraphProto, sources: Mapping[str, str]) -> None:
    """Define each key of `sources` as another name for its value."""
    for name, source in sources.items():
        _append_node(graph, "Identity", [source], name)


def _append_graph(graph: GraphProto, part: GraphProto, scope: str) -> None:
    """Inline `part`. Its inputs and outputs keep their names; other names start with `scope`."""
    scoped = onnx.compose.add_prefix_graph(part, f"{scope}/")
    _append_aliases(graph, _map_names(scoped.input, part.input))
    graph.node.extend(scoped.node)
    graph.initializer.extend(scoped.initializer)
    graph.value_info.extend(scoped.value_info)
    _append_aliases(graph, _map_names(part.output, scoped.output))


def _map_names(keys: Sequence[ValueInfoProto], values: Sequence[ValueInfoProto]) -> dict[str, str]:
    return {key.name: value.name for key, value in zip(keys, values, strict=True)}
