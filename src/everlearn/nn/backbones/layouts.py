"""The architectures of the built-in backbones, as specs."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from everlearn.nn.backbones.base import Spec

_BlockSpec = tuple[str, Spec]  # a key of `BLOCKS`, and the block's arguments


def _describe_conv(width: int, **options: Any) -> _BlockSpec:
    return "conv", {"width": width, **options}


def _describe_small_network(stem: list[_BlockSpec], middle: int, late: int, last: int) -> Spec:
    """`stem` reduces each side to a quarter, and has `middle` output channels."""
    blocks = [
        *stem,
        _describe_conv(middle, residual=True),
        _describe_conv(late, pool=True),
        _describe_conv(late, residual=True),
        _describe_conv(last, kernel=1),
    ]
    return {"blocks": blocks, "taps": [(2, 0.3), (3, 0.3)]}


def _describe_pooled_network(early: int, middle: int, late: int, last: int) -> Spec:
    """A narrow full-resolution convolution gains more accuracy than equally costly epochs."""
    stem = [_describe_conv(16), _describe_conv(early, pool=True), _describe_conv(middle, pool=True)]
    return _describe_small_network(stem, middle, late, last)


def _describe_strided_network(early: int, middle: int, late: int, last: int) -> Spec:
    stem = [
        _describe_conv(early, kernel=4, stride=2),
        _describe_conv(middle, stride=2),
        _describe_conv(middle, residual=True),
    ]
    return _describe_small_network(stem, middle, late, last)


def _describe_deep_network() -> Spec:
    """At a fixed parameter count, narrow layers on large maps beat wide ones on small maps."""
    blocks = [_describe_conv(32)]
    for width, depth in ((64, 1), (96, 2), (136, 1)):
        blocks.append(_describe_conv(width, pool=True))
        blocks += [_describe_conv(width, residual=True) for _ in range(depth)]
    blocks.append(_describe_conv(448, kernel=1))
    return {"blocks": blocks, "taps": [(2, 0.3), (4, 0.3)]}


def _describe_resnet(
    stem: Spec, widths: Iterable[int], depth: int, project: bool, exit_weights: Mapping[int, float]
) -> Spec:
    blocks = [("stem", stem)]
    for stage_index, width in enumerate(widths):
        for block_index in range(depth):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            blocks.append(("basic", {"width": width, "stride": stride, "project": project}))
    return {"blocks": blocks, "taps": list(exit_weights.items())}


def _describe_resnet32(project: bool = False) -> Spec:
    exit_weights = {3: 0.15, 5: 0.3, 7: 0.45, 9: 0.6, 11: 0.75, 13: 0.9}
    return _describe_resnet({"width": 16}, (16, 32, 64), 5, project, exit_weights)


def _describe_resnet18(**stem: Any) -> Spec:
    exit_weights = {1: 0.2, 2: 0.3, 3: 0.4, 4: 0.55, 5: 0.65, 6: 0.75, 7: 0.9}
    return _describe_resnet({"width": 64, **stem}, (64, 128, 256, 512), 2, True, exit_weights)


def _describe_vgg19() -> Spec:
    """An exit follows every second convolution and each hidden linear layer."""
    blocks: list[_BlockSpec] = []
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        blocks += [("vgg", {"width": width, "pool": index == depth - 1}) for index in range(depth)]
    with_dropout = {"width": 4096, "dropout": 0.5}
    blocks += [("dense", {"width": 4096}), ("dense", with_dropout), ("dropout", with_dropout)]
    exit_blocks = enumerate([*range(1, 16, 2), 16, 17], 1)
    return {"blocks": blocks, "taps": [(block, 9 * number / 100) for number, block in exit_blocks]}


def _describe_wide_resnet() -> Spec:
    blocks: list[_BlockSpec] = [("wide-stem", {"width": 16})]
    for width, stride in ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        blocks.append(("pre-activation", {"width": width, "stride": stride}))
    blocks.append(("activation", {"width": 128}))
    return {"blocks": blocks, "taps": [(1, 0.15), (2, 0.35), (3, 0.5), (4, 0.65), (5, 0.8)]}


LAYOUTS: dict[str, Callable[[], Spec]] = {
    "ours": partial(_describe_pooled_network, 32, 64, 128, 192),
    "ours-wide": partial(_describe_pooled_network, 48, 96, 176, 384),
    "ours-deep": _describe_deep_network,
    "strided": partial(_describe_strided_network, 32, 64, 128, 192),
    "mini": partial(_describe_strided_network, 8, 16, 32, 48),
    "resnet32": _describe_resnet32,
    "resnet32-projected": partial(_describe_resnet32, project=True),
    "resnet18": _describe_resnet18,
    "resnet18-64px": partial(_describe_resnet18, pool=True),
    "resnet18-224px": partial(_describe_resnet18, kernel=7, stride=2, pool=True),
    "vgg19-32px": _describe_vgg19,
    "wrn16-2": _describe_wide_resnet,
}
