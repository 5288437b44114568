"""The networks that a `Learner` trains. They take images (N, height, width, 3) in 0..255."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from everlearn.errors import UserError
from everlearn.nn.backbones.base import Backbone, Spec
from everlearn.nn.backbones.factory import build_backbone
from everlearn.nn.backbones.input_transform import resize_input
from everlearn.nn.early_exit import EarlyExitModel
from everlearn.nn.early_exit import ExitSpec as ExitSpec
from everlearn.nn.head_config import build_registered_module, describe_registered_module
from everlearn.nn.heads import ExitOutput, GaussianHead, Head, NearestMeanHead, PublishedExit
from everlearn.nn.modes import use_eval_mode
from everlearn.nn.network_config import BackboneNetworkConfig

# CIFAR-100's statistics. A network trained from scratch needs only the approximate scale.
_DEFAULT_MEAN = (0.5071, 0.4867, 0.4408)
_DEFAULT_STD = (0.2675, 0.2565, 0.2761)
_BUILT_IN_HEADS = (Head, GaussianHead, NearestMeanHead)


class Network(nn.Module, ABC):
    """A chain of segments, each of which ends in an exit. A plain network has one.

    Attributes:
        config_schema: The schema that a stored config is validated against, if any.
        task_sizes: The number of classes that each task added.
        working_size: The height and width of the backbone's input. Pretraining may fix them.
    """

    config_schema: ClassVar[type[BaseModel] | None] = None
    task_sizes: list[int]
    working_size: Any

    @property
    @abstractmethod
    def exit_count(self) -> int:
        """The number of exits, including the last."""

    @property
    def batch_size_divisor(self) -> int:
        """Divides the batch size of inference, if a row needs more memory than its size implies."""
        return 1

    @property
    def early_exit_network(self) -> Network:
        """The network whose early exits give this one's logits unchanged: itself, or its base."""
        return self

    @abstractmethod
    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        """Run the segment before an exit on the previous segment's result, or on the images."""

    @abstractmethod
    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        """Run an exit's classifier on its segment's result `x`."""

    @abstractmethod
    def get_heads(self) -> list[Head]:
        """Return the heads that this network owns, deepest last."""

    @abstractmethod
    def to_config(self, names: Mapping[Network, str]) -> Spec:
        """Return the JSON config from which `from_config` rebuilds the architecture.

        Args:
            names: The name of each network of the state, for references to a shared one.
        """

    def get_class_tasks(self) -> Tensor:
        """Return the index of the task that added each class."""
        return torch.repeat_interleave(torch.tensor(self.task_sizes))

    def get_exit_groups(self) -> list[slice]:
        """Return the groups of exits that were trained together, and so share one TLC fit."""
        return [slice(None)]

    def get_loss_weights(self, epoch: int, epoch_count: int) -> list[float]:
        """Return the loss weight of each output of `forward` in `epoch` of `epoch_count`."""
        return [1.0]

    def compute_diagnostics(self, output: ExitOutput) -> dict[str, Tensor]:
        """Return named values (N, columns) for a run's analysis, from the last exit's `output`."""
        return {}

    def forward(self, x: Tensor) -> list[ExitOutput]:
        """Return the outputs that training uses."""
        return [self.forward_last_exit(x)]

    def forward_last_exit(self, x: Tensor) -> ExitOutput:
        """Return the last exit's output for the images `x`, without running the other heads."""
        for exit_index in range(self.exit_count):
            x = self.forward_segment(exit_index, x)
        return self.forward_head(self.exit_count - 1, x)

    def forward_all_exits(self, x: Tensor) -> list[ExitOutput]:
        """Return the output of each exit for the images `x`, deepest last."""
        outputs = []
        for exit_index in range(self.exit_count):
            x = self.forward_segment(exit_index, x)
            outputs.append(self.forward_head(exit_index, x))
        return outputs


class BackboneNetwork(EarlyExitModel, Network):
    """An `EarlyExitModel` on a chain of blocks. Early exits are added by `add_exit`.

    Args:
        backbone: The blocks and their pooling.
        size: The height and width of the images.

    Attributes:
        width: The width of the pooled features.
        output_blocks: Indices into `backbone.blocks`. `forward` returns these blocks' outputs in
            the last exit's `block_outputs`.
    """

    backbone: Backbone
    config_schema: ClassVar[type[BaseModel] | None] = BackboneNetworkConfig

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, size: tuple[int, int]) -> None:
        working_size = tuple(backbone.spec.get("size", size))
        try:
            super().__init__(backbone, [], torch.empty(1, 3, *working_size, device="meta"))
        except (RuntimeError, AssertionError, ValueError) as error:
            remedy = "Choose another backbone, or resize the images."
            if "registered" in backbone.spec:
                remedy = "Check that each block accepts the output of the previous one."
            raise UserError(
                f"The backbone cannot take {size[0]}x{size[1]} images ({error}). {remedy}"
            ) from None
        self.size = size
        self.working_size = working_size
        self.register_buffer("mean", 255 * torch.tensor(backbone.spec.get("mean", _DEFAULT_MEAN)))
        self.register_buffer("std", 255 * torch.tensor(backbone.spec.get("std", _DEFAULT_STD)))
        self.neck: nn.Module | None = None
        self.output_blocks: Sequence[int] = ()

    def _split_backbone(
        self, example_input: Tensor, channel_axes: Mapping[str, int]
    ) -> tuple[dict[int, torch.Size], int]:
        height, width = example_input.shape[2:]
        return self.backbone.infer_shapes((height, width))  # the blocks need no tracing

    def _get_options(self) -> dict[str, Any]:
        raise make_learner_network_error()

    def add_task(self, class_count: int) -> None:
        """Add `class_count` classes to every exit. It may be 0, for new images of known classes."""
        self._grow_heads(class_count)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every submodule. The training loop decides which ones are frozen."""
        return nn.Module.train(self, mode)

    def replace_heads(self, create_head: Callable[[int, int], Head]) -> None:
        """Replace the head of every exit with `create_head(in_features, class_count)`."""
        for parent in (self, *self.early):
            head = create_head(parent.head.in_features, parent.head.class_count)
            if not isinstance(head, Head):
                raise UserError(
                    f"create_head returned a {type(head).__name__}. A head must subclass "
                    "everlearn.nn.Head."
                )
            parent.head = head.to(parent.head.weight.device)

    def set_neck(self, neck: nn.Module) -> None:
        """Insert `neck` between the pooling and the last exit's head, which is reinitialized."""
        self.neck = neck.to(self.mean.device)
        with torch.no_grad(), use_eval_mode(neck):
            width = neck(self.mean.new_zeros(1, self.width)).shape[1]
        head = type(self.head)(width, self.head.class_count, **self.head.to_config())
        self.head = head.to(self.mean.device)

    def make_gaussian(self) -> None:
        """Give every exit mean pooling and a `GaussianHead`, which is solved in closed form."""
        specs = self.exit_specs
        self.exit_specs = []
        self.early = nn.ModuleList()
        for spec in specs:
            self.add_exit(replace(spec, pooling="mean"))
        self.replace_heads(GaussianHead)

    def use_nearest_means(self) -> None:
        """Give every exit a `NearestMeanHead`, which the caller fills. Published exits max-pool."""
        self.replace_heads(NearestMeanHead)
        for classifier in self.early:
            if isinstance(classifier, PublishedExit):
                nn.init.ones_(classifier.blends)

    @property
    def is_gaussian(self) -> bool:
        """Whether the heads are solved in closed form."""
        return isinstance(self.head, GaussianHead)

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        """Return the modules to train if the first fraction `locked` of the blocks is frozen."""
        frozen_count = self.backbone.count_frozen_blocks(locked)
        if not frozen_count:
            return [self]
        modules = (self.backbone.blocks[frozen_count:], self.early, self.head, self.neck)
        return [module for module in modules if module is not None]

    def get_exit_groups(self) -> list[slice]:
        """Return one group of all exits, or none for closed-form heads, which need no TLC."""
        return [] if self.head.is_closed_form else super().get_exit_groups()

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return the backbone's input (N, 3, *working_size) for `images`."""
        # Whole rows of pixels vectorize; a trailing axis of size three does not.
        mean = self.mean.expand(images.shape[2], -1).flatten()
        std = self.std.expand(images.shape[2], -1).flatten()
        rows = (images.flatten(2) - mean).div_(std)
        x = rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2)
        if self.working_size != self.size:
            x = resize_input(x, self.working_size, self.backbone.spec, self.mean, self.std)
        return x

    def forward_segment(self, exit_index: int, x: Tensor, stop: int | None = None) -> Tensor:
        """Run the segment before an exit, or only its blocks with an index below `stop`."""
        specs = self.exit_specs
        if exit_index == 0:
            x = self.normalize_images(x)
        start = specs[exit_index - 1].block + 1 if exit_index else 0
        if stop is None and exit_index < len(specs):
            stop = specs[exit_index].block + 1
        for block in islice(self.backbone.blocks, start, stop):
            x = block(x)
        return x

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        """Run an exit's classifier on the output `x` of the block before it."""
        if exit_index < len(self.early):
            if self.exit_specs[exit_index].detached:
                x = x.detach()
            return self.early[exit_index](self.backbone.to_feature_map(x))
        return self.classify_features(self.backbone.pool(x))

    def classify_features(self, features: Tensor) -> ExitOutput:
        """Run the neck, if there is one, and the last exit's head on the pooled `features`."""
        if self.neck is not None:
            features = self.neck(features)
        return ExitOutput(features, self.head(features), self.head.compute_extras(features))

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        """Return the output of each exit for the images `x`, deepest last."""
        if not self.output_blocks:
            return self.forward_all_exits(x)
        *maps, features = self.backbone.forward_intermediates(self.normalize_images(x))
        outputs = [
            self.forward_head(index, maps[spec.block]) for index, spec in enumerate(self.exit_specs)
        ]
        requested = [maps[index] for index in self.output_blocks]
        return [*outputs, replace(self.classify_features(features), block_outputs=requested)]

    def _create_plain_config(self) -> Spec:
        """Return the config of this backbone with a linear head and no early exits."""
        return {
            "backbone": self.backbone.spec,
            "size": self.size,
            "taps": [],
            "task_sizes": self.task_sizes,
            "gaussian": False,
        }

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        """Return the JSON config from which `from_config` rebuilds the architecture."""
        config = self._create_plain_config() | {
            "taps": [asdict(spec) for spec in self.exit_specs],
            "gaussian": self.is_gaussian,
        }
        if isinstance(self.head, NearestMeanHead):
            config["nearest_mean"] = True
        if self.output_blocks:
            config["output_blocks"] = list(self.output_blocks)
        if self.neck is not None:
            config["neck"] = describe_registered_module(self.neck)
        heads = [
            None if type(head) in _BUILT_IN_HEADS else describe_registered_module(head)
            for head in self.get_heads()
        ]
        if any(heads):
            config["heads"] = heads
        return config

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        """Return the network of `config`, with random weights.

        Args:
            config: The result of `to_config`.
            networks: The networks of the same state that were built before this one.
        """
        network = cls(build_backbone(config["backbone"]), tuple(config["size"]))
        for tap in config["taps"]:
            network.add_exit(ExitSpec(**tap))
        for class_count in config["task_sizes"]:
            network.add_task(class_count)
        if config["gaussian"]:
            network.make_gaussian()
        if config.get("nearest_mean"):
            network.use_nearest_means()
        network.output_blocks = config.get("output_blocks", ())
        if "neck" in config:
            network.set_neck(build_registered_module(config["neck"], network.width))
        parents = (*network.early, network)
        for parent, head_config in zip(parents, config.get("heads", ()), strict=False):
            if head_config is not None:
                shape = (parent.head.in_features, parent.head.class_count)
                parent.head = build_registered_module(head_config, *shape)
        return network


def make_learner_network_error() -> UserError:
    """Return the error for calling a wrapper's `save` on a network that a `Learner` owns."""
    return UserError(
        "This network is saved with its Learner. Give the Learner a directory, and open that "
        "with Learner.load."
    )
