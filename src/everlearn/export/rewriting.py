"""Exact rewrites of a float graph that save passes over its activations."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as common_passes
from onnxscript import rewriter
from onnxscript.rewriter import pattern

_TO_CHANNELS_FIRST = [0, 3, 1, 2]
_TO_CHANNELS_LAST = [0, 2, 3, 1]


def _can_scale(weight: Any, bias: Any, scale: Any) -> bool:
    """Whether a layer's parameters are constants, and `scale` is a constant vector."""
    are_constant = all(value.const_value is not None for value in (weight, bias, scale))
    return are_constant and len(scale.const_value.shape) == 1


def _scale_constant(op: Any, constant: Any, scale: Any, layer_input: Any) -> Any:
    """Return a new initializer, since layers with equal parameters share one."""
    product = constant.const_value.numpy() * scale.const_value.numpy()
    return op.initializer(ir.tensor(product), f"{layer_input.name}_{constant.name}_{scale.name}")


class _ChannelsLastResidual(pattern.RewriteRuleClassBase):
    """Add ConvNeXt's scaled residual before its transpose, which onnxruntime then fuses."""

    def pattern(self, op: Any, x: Any, scale: Any, shortcut: Any) -> Any:
        return op.Add(op.Mul(op.Transpose(x, perm=_TO_CHANNELS_FIRST), scale), shortcut)

    def check(self, context: Any, x: Any, scale: Any, shortcut: Any) -> Any:
        if scale.const_value is None or len(shortcut.shape or ()) != 4:
            return False
        return scale.const_value.shape[-3:] == (scale.const_value.size, 1, 1)

    def rewrite(self, op: Any, x: Any, scale: Any, shortcut: Any) -> Any:
        vector = op.initializer(ir.tensor(scale.const_value.numpy().ravel()), f"{x.name}_scale")
        total = op.Add(op.Mul(x, vector), op.Transpose(shortcut, perm=_TO_CHANNELS_LAST))
        return op.Transpose(total, perm=_TO_CHANNELS_FIRST)


class _FusedLayerScale(pattern.RewriteRuleClassBase):
    """Multiply a linear layer's weight and bias by the layer scale that follows it."""

    def pattern(self, op: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
        return op.Mul(op.Add(op.MatMul(x, weight), bias), scale)

    def check(self, op: Any, *args: Any, **values: Any) -> Any:
        return _can_scale(values["weight"], values["bias"], values["scale"])

    def rewrite(self, op: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
        product = op.MatMul(x, _scale_constant(op, weight, scale, x))
        return op.Add(product, _scale_constant(op, bias, scale, x))


class _FusedNormScale(pattern.RewriteRuleClassBase):
    """Multiply a layer norm's weight and bias by the channel scale that follows it."""

    def pattern(self, op: Any, x: Any, weight: Any, bias: Any, scale: Any, epsilon: Any) -> Any:
        return op.Mul(op.LayerNormalization(x, weight, bias, axis=-1, epsilon=epsilon), scale)

    def check(self, op: Any, *args: Any, **values: Any) -> Any:
        return _can_scale(values["weight"], values["bias"], values["scale"])

    def rewrite(self, op: Any, x: Any, weight: Any, bias: Any, scale: Any, epsilon: Any) -> Any:
        parameters = (_scale_constant(op, value, scale, x) for value in (weight, bias))
        return op.LayerNormalization(x, *parameters, axis=-1, epsilon=epsilon)


def rewrite_graph(model: ir.Model) -> None:
    """Apply the rewrites to `model` in place."""
    for rule in (_ChannelsLastResidual, _FusedLayerScale, _FusedNormScale):
        rewriter.rewrite(model, [rule.rule()])
    common_passes.RemoveUnusedNodesPass()(model)
