"""DLC: after the method's own training, a second phase trains adapters, a gate and a wide head."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from everlearn.addons.dlc.losses import GateImportanceLoss
from everlearn.addons.dlc.network import DLCNetwork
from everlearn.config.settings import Schedule
from everlearn.core import (
    AddOn,
    Context,
    Edit,
    LossFunction,
    Stage,
    Task,
    Train,
    View,
    WeightedLosses,
)
from everlearn.errors import UserError
from everlearn.losses import AdjustedCrossEntropy, Distillation, auxiliary_cross_entropy
from everlearn.nn.dlc import AdapterLayout, get_default_gate_width
from everlearn.nn.lora import find_target_modules, get_block_index
from everlearn.nn.network import BackboneNetwork
from everlearn.nn.target_probe import select_effective_block_targets
from everlearn.runtime.heap import release_free_memory

_DISTILLATION_TEMPERATURE = 4
_MAX_TASKS_AT_FULL_LR = 10
_RECIPE_DEFAULTS: dict[str, dict[str, Any]] = {
    # Only the adapters learn features under "locked", so they get more capacity and more epochs.
    "locked": {"plugins": 2, "rank": 16, "epochs": 8, "first_epochs": 1, "lr": 0.01},
    "pretrained": {"epochs": 1, "lr": 3e-4},
    "paper": {
        "adjustment": 0,
        "distillation": 0,
        "residual": False,
        "recalibrate": True,
        "epochs": None,
    },
}


class DLC(AddOn):
    """LoRA adapters for each task, a gate and a wide head, trained after the method's stages."""

    needs_exemplars = True

    plugins: NonNegativeInt = Field(
        default=1,
        description="LoRA adapters for each task, on the last conv or linear layers of the main "
        "path. 0 trains only the gate and the wide head.",
    )
    rank: PositiveInt | None = Field(
        default=None,
        description="The adapters' rank. Unset: 8, or 16 for features of width 512 or more.",
    )
    alpha: PositiveFloat | None = Field(
        default=None, description="An adapter's output is scaled by alpha / rank. Unset: the rank."
    )
    gate: bool = Field(
        default=True, description="Use the gate. False also removes the importance loss."
    )
    gate_width: PositiveInt | None = Field(
        default=None,
        description="The gate's hidden width. Unset: 16 for features of width 64 or less, else 4.",
    )
    importance: Literal["mse", "norm", "off"] = Field(
        default="mse",
        description="The gate's importance loss: the mean squared error, the L2 norm as the paper "
        "prints it, or none.",
    )
    auxiliary: NonNegativeFloat = Field(default=1, description="The auxiliary loss's weight.")
    adjustment: NonNegativeFloat = Field(
        default=1.2,
        description="The multiple of the log class prior that the loss adds to the logits. "
        "0 gives plain cross-entropy.",
    )
    distillation: NonNegativeFloat = Field(
        default=1,
        description="The weight of distillation at temperature 4, if the method has a teacher.",
    )
    residual: bool = Field(
        default=True, description="The wide head starts at zero and adds to the method's logits."
    )
    recalibrate: bool = Field(
        default=False,
        description="Repeat the method's correction, such as weight aligning, on the wide head.",
    )
    epochs: PositiveInt | None = Field(
        default=4, description="The second phase's epochs. Unset: later.epochs."
    )
    first_epochs: PositiveInt | None = Field(
        default=None, description="The second phase's epochs in the first task. Unset: dlc.epochs."
    )
    lr: PositiveFloat = Field(
        default=0.1,
        description="The second phase's learning rate. With dlc.residual, it is multiplied by "
        "10 / tasks after the tenth task.",
    )
    control: bool = Field(
        default=False, description="Also train and score the same heads without adapters."
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        return {f"dlc.{key}": value for key, value in _RECIPE_DEFAULTS.get(recipe, {}).items()}

    def extend(self, stages: list[Stage], task: Task) -> list[Stage]:
        phase_two = self._create_stages(stages, task, "dlc", "served")
        if self.control:  # its stages have the same names, and so draw the same batches
            control = self.model_copy(update={"plugins": 0})
            phase_two += control._create_stages(stages, task, "control", "control")
        # Insert before the memory is updated, so that both phases train on the same images.
        roles = ("fit", "calibrate")
        end = 1 + max(index for index, stage in enumerate(stages) if stage.role in roles)
        return [*stages[:end], *phase_two, *stages[end:]]

    def _create_stages(
        self, stages: list[Stage], task: Task, network_name: str, view_name: str
    ) -> list[Stage]:
        """Return the second phase's stages, given the method's `stages`."""
        fit = [stage for stage in stages if isinstance(stage, Train) and stage.role == "fit"][-1]
        teacher = fit.teacher if self.distillation and task.n_old else None
        corrections = []
        if self.recalibrate:
            corrections = [stage for stage in stages if stage.role == "calibrate"]
        return [
            Edit("dlc grow", "prepare", self._grow_network, network_name),
            Train(
                "dlc",
                self._create_losses(task, teacher),
                self._create_schedule(task),
                fit.feed,
                DLCNetwork.get_trainable_modules,
                teacher,
                network_name,
                replayed=fit.replayed,
            ),
            *(replace(stage, name=f"dlc {stage.name}", net=network_name) for stage in corrections),
            Edit("dlc serve", "serve", partial(_register_view, view_name), network_name),
        ]

    def _create_schedule(self, task: Task) -> Schedule:
        later = task.settings.later
        epochs = self.epochs or later.epochs
        if task.index == 0 and self.first_epochs:
            epochs = self.first_epochs
        lr = self.lr
        if self.residual:
            # The branches are nearly equal, so each raises the wide head's effective learning rate.
            lr *= min(1, _MAX_TASKS_AT_FULL_LR / (task.index + 1))
        return later.model_copy(update={"epochs": epochs, "lr": lr, "filter_lr": 0, "cropped": 0})

    def _create_losses(self, task: Task, teacher: str | None) -> WeightedLosses:
        terms: list[tuple[float, LossFunction]] = [
            (1, AdjustedCrossEntropy(strength=self.adjustment))
        ]
        if self.auxiliary and task.n_old:
            terms.append((self.auxiliary, auxiliary_cross_entropy))
        if self.gate and self.importance != "off":
            terms.append((1, GateImportanceLoss(task.index + 1, squared=self.importance == "mse")))
        if teacher:
            weight = self.distillation * _DISTILLATION_TEMPERATURE**2
            terms.append((weight, Distillation(_DISTILLATION_TEMPERATURE)))
        return terms

    def _grow_network(self, context: Context) -> None:
        """Create this task's network. It keeps the earlier adapters; the gate and heads are new."""
        release_free_memory()  # new tensor shapes in every task fragment the heap
        networks = context.state.networks
        main = context.state.main
        with_auxiliary = bool(self.auxiliary and context.task.n_old)
        previous = networks.get(context.network_name)
        if isinstance(previous, DLCNetwork):
            # The earlier adapters are valid only on the layers that they were trained on.
            network = DLCNetwork(main, previous.layout, main.task_sizes, with_auxiliary)
            for index, adapters in enumerate(previous.plugins):
                network.plugins[index] = adapters
        else:
            network = DLCNetwork(main, self._create_layout(main), main.task_sizes, with_auxiliary)
        networks[context.network_name] = network

    def _create_layout(self, main: BackboneNetwork) -> AdapterLayout:
        first_block = main.exit_specs[-1].block + 1 if main.exit_specs else 0
        paths = [
            path
            for path in find_target_modules(main.backbone)
            if get_block_index(path) >= first_block
        ]
        if self.plugins:
            paths = select_effective_block_targets(main.backbone, paths, main.working_size)
        if self.plugins > len(paths):
            scope = "after its last early exit" if main.exit_specs else "in all"
            raise UserError(
                f"dlc.plugins is {self.plugins}, but the backbone has {len(paths)} layers for "
                f"adapters {scope}. Set it to at most {len(paths)}."
            )
        # These ranks match the paper's parameter counts for ResNet-32 and ResNet-18.
        rank = self.rank or (16 if main.width >= 512 else 8)
        gate_width = self.gate_width or get_default_gate_width(main.width)
        return AdapterLayout(
            hosts=paths[len(paths) - self.plugins :],
            rank=rank,
            scale=(self.alpha or rank) / rank,
            gate_width=gate_width if self.gate else 0,
            residual=self.residual,
        )


def _register_view(view_name: str, context: Context) -> None:
    """Remove the auxiliary head, and predict with the DLC network in the view `view_name`."""
    network = context.network
    assert isinstance(network, DLCNetwork)
    network.auxiliary = None
    release_free_memory()  # evaluation rarely reuses the blocks that training has freed
    context.state.serving.views |= {view_name: View(context.network_name), "base": View("main")}
