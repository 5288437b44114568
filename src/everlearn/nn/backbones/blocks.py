"""The blocks of the built-in backbones."""

from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """A block whose main path may stack one copy of the batch for each LoRA adapter."""

    fusable_pairs: tuple[tuple[str, str], ...] = ()  # (convolution, the BatchNorm right after it)

    @staticmethod
    def add_shortcut(main: Tensor, shortcut: Tensor) -> Tensor:
        """Add `shortcut`, in place, to each copy of the batch that `main` stacks."""
        if main.shape[0] == shortcut.shape[0]:
            return main.add_(shortcut)
        return main.unflatten(0, (-1, shortcut.shape[0])).add_(shortcut).flatten(0, 1)


def _create_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return conv


class ConvBlock(Block):
    """Conv, an optional 2x2 max-pool, BatchNorm and SiLU, with an optional shortcut."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        kernel: int = 3,
        stride: int = 1,
        pool: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.conv = _create_conv(in_channels, width, kernel, stride)
        self.pool = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()
        self.norm = nn.BatchNorm2d(width)
        self.residual = residual
        self.fusable_pairs = () if pool else (("conv", "norm"),)

    def forward(self, x: Tensor) -> Tensor:
        main = F.silu(self.norm(self.pool(self.conv(x))), inplace=not self.training)
        return self.add_shortcut(main, x) if self.residual else main


class ResNetStem(Block):
    """Conv, BatchNorm, an optional 3x3 max-pool and ReLU."""

    fusable_pairs = (("conv", "norm"),)

    def __init__(
        self, in_channels: int, width: int, kernel: int = 3, stride: int = 1, pool: bool = False
    ) -> None:
        super().__init__()
        self.conv = _create_conv(in_channels, width, kernel, stride)
        self.norm = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.norm(self.conv(x))).relu_()


class _Subsample(nn.Module):
    """The CIFAR ResNets' shortcut: every second pixel, with zero channels appended."""

    def __init__(self, extra_channels: int) -> None:
        super().__init__()
        self.extra_channels = extra_channels

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra_channels))


class ResNetBlock(Block):
    """ResNet's basic block. With a stride, `project` selects a 1x1 convolution as shortcut."""

    fusable_pairs = (("conv1", "norm1"), ("conv2", "norm2"))

    def __init__(
        self, in_channels: int, width: int, stride: int = 1, project: bool = False
    ) -> None:
        super().__init__()
        self.conv1 = _create_conv(in_channels, width, 3, stride)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = _create_conv(width, width, 3)
        self.norm2 = nn.BatchNorm2d(width)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 and project:
            self.shortcut = nn.Sequential(
                _create_conv(in_channels, width, 1, stride), nn.BatchNorm2d(width)
            )
        elif stride > 1:
            self.shortcut = _Subsample(width - in_channels)

    def forward(self, x: Tensor) -> Tensor:
        main = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        return self.add_shortcut(main, self.shortcut(x)).relu_()


class VGGBlock(Block):
    """Conv, BatchNorm, ReLU and an optional 2x2 max-pool, with PyTorch's default initialization."""

    fusable_pairs = (("conv", "norm"),)

    def __init__(self, in_channels: int, width: int, pool: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.norm(self.conv(x)).relu_())


class DenseBlock(Block):
    """Dropout, a linear layer and ReLU. A feature map is first averaged over its positions."""

    def __init__(self, in_channels: int, width: int, dropout: float = 0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(in_channels, width)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            x = x.mean((2, 3))
        return self.linear(self.dropout(x)).relu()


class DropoutBlock(Block):
    """Dropout, as a block of its own, so that an early exit can read its input."""

    def __init__(self, in_channels: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(x)


class WideResNetStem(Block):
    """A convolution alone, since a pre-activation block follows."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv = _create_conv(in_channels, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class PreActivationBlock(Block):
    """WideResNet's block. If the width changes, the shortcut projects the activated input."""

    fusable_pairs = (("conv1", "norm2"),)

    def __init__(self, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _create_conv(in_channels, width, 3, stride)
        self.norm2 = nn.BatchNorm2d(width)
        self.conv2 = _create_conv(width, width, 3)
        self.shortcut = None
        if in_channels != width:
            self.shortcut = _create_conv(in_channels, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.norm1(x).relu_()
        main = self.conv2(self.norm2(self.conv1(activated)).relu_())
        return self.add_shortcut(main, x if self.shortcut is None else self.shortcut(activated))


class ActivationBlock(Block):
    """BatchNorm and ReLU, which follow the last pre-activation block."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x).relu_()


BLOCKS: dict[str, type[Block]] = {
    "conv": ConvBlock,
    "stem": ResNetStem,
    "basic": ResNetBlock,
    "vgg": VGGBlock,
    "dense": DenseBlock,
    "dropout": DropoutBlock,
    "wide-stem": WideResNetStem,
    "pre-activation": PreActivationBlock,
    "activation": ActivationBlock,
}
