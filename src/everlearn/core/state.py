"""A task, and the state that its stages change."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from everlearn.config.settings import Schedule, Settings
from everlearn.core.calibration import Calibration
from everlearn.core.estimator import Estimator
from everlearn.core.label_map import LabelMap
from everlearn.core.seen_images import SeenImages
from everlearn.data.images import Images
from everlearn.nn.network import BackboneNetwork, Network
from everlearn.nn.routing import ExitPolicy

_create_empty_counts = partial(torch.zeros, 0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Task:
    """The input of one call of `Learner.learn`.

    Attributes:
        index: The number of earlier tasks.
        data: The new training images, labeled by their index among all outputs so far.
        n_old: The number of outputs before this task.
        exemplar_budget: The memory's capacity for exemplars, in the unit of `settings.memory`.
        settings: The plan's settings.
        seen_counts: Each output's number of training images in earlier tasks.
        exemplar_counts: Each output's number of exemplars at the start of this task.
    """

    index: int
    data: Images
    n_old: int
    exemplar_budget: int
    settings: Settings
    seen_counts: Tensor = field(default_factory=_create_empty_counts)
    exemplar_counts: Tensor = field(default_factory=_create_empty_counts)

    @property
    def n_classes(self) -> int:
        """The number of outputs, including this task's."""
        return len(self.data.classes)

    @property
    def old_class_fraction(self) -> float:
        """The fraction of the classes that have no image in `data`."""
        return 1 - len(self.data.get_present_classes()) / self.n_classes

    @property
    def schedule(self) -> Schedule:
        """`settings.first` in the first task, and `settings.later` afterwards."""
        return self.settings.later if self.index else self.settings.first


@dataclass(frozen=True)
class View:
    """One way to predict with the trained networks.

    Attributes:
        network: A key of `State.networks`.
        policy: How the network's early exits are used; None to use only the last exit.
    """

    network: str
    policy: ExitPolicy | None = None


@dataclass(eq=False, slots=True)
class ServingState:
    """What inference needs in addition to the networks.

    Attributes:
        views: "served" makes the predictions. A benchmark scores the others too.
        calibration: The calibration of the view "served"; None with too few held-out images.
        mirrored: Whether logits are averaged with those of the horizontally flipped image.
        mirror_margins: By view: only an image whose two largest logits are closer than this is
            flipped. A view without an entry flips every image.
    """

    views: dict[str, View]
    calibration: Calibration | None = None
    mirrored: bool = False
    mirror_margins: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class State:
    """Everything that persists between stages, and is saved with the model.

    Attributes:
        networks: "main", and any that stages add. "teacher" is deleted at the end of each task.
        serving: How the networks are used for inference.
        memory: The exemplars, best first within each class.
        held_out: Stored images that are never trained on.
        label_map: The class of each output.
        seen: A record of the images learned.
        stats: Named tensors for a method's own use.
        estimator: What closed-form heads are solved from, if the method has them.
    """

    networks: dict[str, Network]
    serving: ServingState
    memory: Images
    held_out: Images
    label_map: LabelMap = field(default_factory=LabelMap)
    seen: SeenImages = field(default_factory=SeenImages)
    stats: dict[str, Tensor] = field(default_factory=dict)
    estimator: Estimator | None = None

    @property
    def is_cross_validated(self) -> bool:
        """Whether the estimator provides held-out logits, in place of `held_out`."""
        estimator = self.estimator
        return estimator is not None and estimator.cross_validate(estimator) is not None

    @property
    def main(self) -> BackboneNetwork:
        """The network that the method trains."""
        main = self.networks["main"]
        assert isinstance(main, BackboneNetwork)
        return main
