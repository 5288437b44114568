"""The settings and the stages of `adapted`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from everlearn import UserError, edits
from everlearn.core import Context, Edit, Method, Stage, Task
from everlearn.methods.adapted.network import AdaptedLayout, AdaptedNetwork
from everlearn.methods.adapted.training import (
    TRAINING_NETWORK,
    AdapterTrainingNetwork,
    compute_task_cross_entropy,
    get_trunk_tokens,
    imprint_head,
)
from everlearn.methods.adapted.update import update_network
from everlearn.nn.backbones.transformer import TransformerBackbone

_MAX_FEATURES = 8192  # of the trunk's head, whose covariance then takes 256 MiB
_DEFAULTS = {
    **edits.VIT_DEFAULTS,
    **edits.make_shared_schedule(optimiser="adamw", batch_size=32, lr=1e-3, weight_decay=0.01),
    **edits.make_shared_schedule(warmup=0.1, decay="linear", milestones=[], backbone_lr=None),
    "first.epochs": 4,
    "later.epochs": 3,
    "later.lr": 2e-3,
    "locked": 0,
    "resize": "bicubic",
    "augment.shift": 0,
    "augment.brightness": 0,
    "augment.contrast": 0,
}


class Adapted(Method):
    """LoRA adapters for each task on a pretrained ViT, with heads solved from class statistics."""

    keeps_exemplars = False
    trains_heads = False
    recipe = "pretrained"

    adapt_trunk: bool = Field(
        default=True,
        description="The first task also trains adapters on the blocks before the branches. They "
        "are merged into the weights, which all tasks then share.",
    )
    branch_blocks: NonNegativeInt = Field(
        default=1,
        description="The number of last blocks whose adapters each task keeps as its own branch. "
        "0 gives no branches.",
    )
    head_blocks: PositiveInt = Field(
        default=4,
        description="The number of blocks whose features the trunk's head reads, counting back "
        "from the last. With the add-on exits, an early exit follows each.",
    )
    head_stride: PositiveInt = Field(
        default=2, description="The distance between two blocks that the trunk's head reads."
    )
    rank: PositiveInt = Field(default=8, description="The rank of each adapter.")

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        return dict(_DEFAULTS)

    def stages(self, task: Task) -> list[Stage]:
        stages: list[Stage] = []
        if task.index == 0:
            stages.append(Edit("create network", "prepare", self._replace_network))
        return [
            *stages,
            edits.grow_heads,
            *self._create_training_stages(task),
            Edit("solve", "fit", update_network),
        ]

    def _create_training_stages(self, task: Task) -> list[Stage]:
        adapts_trunk = self.adapt_trunk and task.index == 0
        adds_branch = self.branch_blocks > 0 and task.n_old < task.n_classes
        has_loss = len(task.data.get_present_classes()) > 1
        if not (has_loss and (adapts_trunk or adds_branch)):
            return []
        terms = [(1, compute_task_cross_entropy)]
        training_stage = edits.create_training_stage(task, terms, net=TRAINING_NETWORK)
        if not adapts_trunk:
            training_stage = replace(training_stage, feed=get_trunk_tokens, views=(False,))
        return [
            Edit("add adapters", "prepare", partial(_add_adapters, adapts_trunk)),
            Edit("imprint", "fit", imprint_head, TRAINING_NETWORK),
            training_stage,
        ]

    def _replace_network(self, context: Context) -> None:
        original = context.state.main
        backbone = edits.get_plain_vit(context, self, "another method")
        self._check_limits(backbone)
        layout = AdaptedLayout(
            rank=self.rank,
            branch_blocks=self.branch_blocks,
            head_blocks=self.head_blocks,
            head_stride=self.head_stride,
            has_exits=original.exit_count > 1,
        )
        network = AdaptedNetwork(backbone, original.size, layout)
        if layout.has_exits and network.exit_count == 1:
            raise UserError(
                "adapted.head_blocks=1 with adapted.branch_blocks=0 leaves no block for an early "
                "exit. Raise one of them, or remove the add-on 'exits'."
            )
        context.state.networks["main"] = network

    def _check_limits(self, backbone: TransformerBackbone) -> None:
        block_count = len(backbone.transformer_blocks)
        width = backbone.embedding_width
        limits = {
            "branch_blocks": block_count,
            "head_blocks": min(math.ceil(block_count / self.head_stride), _MAX_FEATURES // width),
            "rank": width,
        }
        for name, limit in limits.items():
            if getattr(self, name) > limit:
                raise UserError(
                    f"adapted.{name} is {getattr(self, name)}, too large for a backbone with "
                    f"{block_count} blocks of width {width}. Set it to at most {limit}."
                )


def _add_adapters(adapts_trunk: bool, context: Context) -> None:
    main = context.state.main
    assert isinstance(main, AdaptedNetwork)
    start_block = main.backbone.find_block_range().start if adapts_trunk else main.branch_start
    precision = str(context.device.dtype).removeprefix("torch.")
    context.state.networks[TRAINING_NETWORK] = AdapterTrainingNetwork(main, start_block, precision)
