"""The base classes of methods and add-ons."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from everlearn.config.settings import Options
from everlearn.core.stages import Stage
from everlearn.core.state import Task


class Component(Options):
    """A method or an add-on. It is immutable, and its fields are its settings.

    Attributes:
        replaced_defaults: By full key, an earlier release's default and the one that replaces it.
            A model or run of that release keeps its value where a plan gives the new default.
    """

    replaced_defaults: ClassVar[Mapping[str, tuple[Any, Any]]] = {}

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        """Return the settings that it overrides, by their full keys, such as "later.lr".

        Args:
            recipe: The name of the plan's recipe.
        """
        return {}


class Method(Component):
    """A class-incremental learning method. Register a subclass under "methods".

    Attributes:
        keeps_exemplars: Whether it uses the rehearsal memory.
        single_backbone: Whether its network has one backbone, as add-ons require.
        supports_addons: Whether add-ons can extend its network. They run the backbone's blocks
            themselves, and so would bypass prompts or adapters that its network inserts.
        uses_gradients: Whether it has a `Train` stage.
        freezes_backbone: Whether it has no `Train` stage after the first task. With a pretrained
            backbone, a benchmark then uses the feature cache.
        trains_heads: Whether the heads that predict are trained. If false, add-ons that change
            their loss or correct them are refused.
        recipe: Its recipe, unless the user or a pretrained backbone selects another.
        uncropped_defaults: Defaults for its own fields, for photos that are too far from square
            to crop.
    """

    keeps_exemplars: ClassVar[bool] = True
    single_backbone: ClassVar[bool] = True
    supports_addons: ClassVar[bool] = True
    uses_gradients: ClassVar[bool] = True
    freezes_backbone: ClassVar[bool] = False
    trains_heads: ClassVar[bool] = True
    recipe: ClassVar[str] = "fast"
    uncropped_defaults: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def stages(self, task: Task) -> list[Stage]:
        """Return the stages that learn `task`, in order."""


class AddOn(Component):
    """A transformation of any method's stages. Register a subclass under "addons".

    Attributes:
        needs_exemplars: Whether it requires a method that keeps exemplars.
        needs_gradients: Whether it requires a method with a `Train` stage.
    """

    needs_exemplars: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = False

    @classmethod
    def check_compatibility(cls, method: type[Method]) -> str | None:
        """Return why it cannot extend `method`, with {} for the method's name; None if it can."""
        if not method.supports_addons:
            return "needs a network that is a plain chain of blocks, and {} has none"
        if cls.needs_exemplars and not method.keeps_exemplars:
            return "needs exemplars, and {} keeps none"
        if cls.needs_gradients and not method.uses_gradients:
            return "changes a loss, and {} has none"
        if cls.needs_gradients and method.freezes_backbone:
            return "changes the loss of the later tasks, and {} has none"
        if cls.needs_gradients and not method.trains_heads:
            return "changes the loss of trained heads, and {} has none"
        if not method.single_backbone:
            return "needs a single backbone, and {} grows more"
        return None

    @abstractmethod
    def extend(self, stages: list[Stage], task: Task) -> list[Stage]:
        """Return the stages to run in place of `stages`.

        Args:
            stages: The stages of the method and of the add-ons that sort before this one by name.
            task: The task to learn.
        """
