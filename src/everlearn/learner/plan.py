"""A method, its add-ons and every setting, resolved from names and overrides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import nn

from everlearn import registry
from everlearn.config.applicability import LEARNER_RULES, REVISION_RULES, refuse_unused_settings
from everlearn.config.plan_checks import check_recipe, check_setting_keys
from everlearn.config.recipes import PAIRINGS, RECIPES, get_default_method
from everlearn.config.setting_keys import (
    NAME_KEYS,
    dump_settings,
    list_setting_keys,
    nest_settings,
    parse_settings,
)
from everlearn.config.settings import Settings
from everlearn.core import AddOn, Component, Method, Stage, Task, get_memory_costs
from everlearn.data.images import Images
from everlearn.errors import UserError
from everlearn.nn.backbones.user_module import ModuleBackbone, to_module_backbone

MAX_HELD_OUT_COUNT = 1000  # images; more would help thresholds less than they would help training
_STAGE_EPOCHS = re.compile(r".*\.(first_)?epochs")
_REVISABLE = re.compile(
    rf"(first|later|augment)\..*|{_STAGE_EPOCHS.pattern}|.*\.lr|memory|memory_per_class|seed"
    "|mirror|mirror_margin"
)


@dataclass(frozen=True)
class Plan:
    """How to learn. Create one with `Plan.make`.

    Attributes:
        method_name: The method's registered name.
        method: The method, with its own settings.
        addons: The add-ons by name, in the order in which they apply.
        recipe: The name of the recipe that supplied the defaults.
        settings: The settings that all methods share.
        backbone_module: The user's module, if `settings.backbone` names one.
    """

    method_name: str
    method: Method
    addons: Mapping[str, AddOn]
    recipe: str
    settings: Settings
    backbone_module: ModuleBackbone | None = field(default=None, compare=False)

    @classmethod
    def make(
        cls,
        method: str | None = None,
        addons: Sequence[str] = (),
        recipe: str | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        backbone: str | nn.Module | ModuleBackbone | None = None,
    ) -> Self:
        """Start from the recipe, then apply the method's defaults, the add-ons', and `settings`.

        Args:
            method: The name of a method. The default is "balanced", or "analytic" under the
                recipe "quick".
            addons: The names of add-ons.
            recipe: The name of a recipe. The default is "pretrained" for a pretrained backbone,
                and otherwise the method's.
            settings: Values by full key, such as "later.lr" or "dlc.rank". The key "epochs" sets
                every stage's.
            defaults: A dataset's or a protocol's values. `settings` override them, and they are
                not required to have an effect.
            backbone: The same as `settings["backbone"]`: a name, or your own `nn.Module`.

        Raises:
            UserError: A name or a value is invalid, or one of `settings` can have no effect.
        """
        settings = dict(settings or {})
        if backbone is not None:
            if "backbone" in settings:
                raise UserError('backbone and settings["backbone"] are both given. Give one.')
            settings["backbone"] = backbone
        plan = cls.resolve(method, addons, recipe, settings, defaults=defaults)
        refuse_unused_settings(settings, [plan.to_dict()], LEARNER_RULES)
        return plan

    @classmethod
    def resolve(
        cls,
        method: str | None = None,
        addons: Sequence[str] = (),
        recipe: str | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        """As `make`, but accept `settings` that have no effect."""
        method = get_default_method(recipe) if method is None else method
        settings = dict(settings or {})
        defaults = dict(defaults or {})
        module = to_module_backbone(settings.get("backbone"))
        if module:
            if settings.get("weights"):
                raise UserError(
                    "The setting weights does not apply to a backbone that is a module. "
                    "Load the weights into the module, and leave the setting out."
                )
            settings["backbone"] = module.name
        overrides = defaults | settings

        component_classes = {method: registry.load_component("methods", method)}
        for name in _sort_addons(addons):
            component_classes[name] = registry.load_component("addons", name)
        if not recipe:
            is_pretrained = _names_pretrained_weights(overrides)
            recipe = "pretrained" if is_pretrained else component_classes[method].recipe
        check_recipe(recipe)
        known_keys = _list_known_keys(component_classes)
        check_setting_keys(overrides, known_keys, component_classes)

        values = dict(RECIPES[recipe])
        for name, component_class in component_classes.items():
            values |= component_class.get_defaults(recipe) | PAIRINGS.get((method, name), {})
        values |= _expand_epochs(defaults, known_keys) | _expand_epochs(settings, known_keys)
        nested = nest_settings(values)
        components = {
            name: parse_settings(component_class, nested.pop(name, {}), f"{name}.")
            for name, component_class in component_classes.items()
        }
        shared_settings = parse_settings(Settings, nested)
        plan = cls(method, components.pop(method), components, recipe, shared_settings, module)
        registry.load_component("selectors", shared_settings.exemplars)
        plan._check_addons()
        return plan

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the plan whose `to_dict` is `values`."""
        settings = dict(values)
        method, addons, recipe = (settings.pop(key) for key in NAME_KEYS)
        return cls.resolve(method, addons, recipe, settings)

    def to_dict(self) -> dict[str, Any]:
        """Return "method", "addons", "recipe" and every setting by its full key, as JSON values."""
        values = {"method": self.method_name, "addons": list(self.addons), "recipe": self.recipe}
        values |= dump_settings(self.settings)
        for name, component in {self.method_name: self.method, **self.addons}.items():
            values |= dump_settings(component, f"{name}.")
        return values

    def with_overrides(
        self,
        settings: Mapping[str, Any],
        method: str | None = None,
        addons: Sequence[str] | None = None,
        recipe: str | None = None,
    ) -> Plan:
        """Return this plan with changed `settings`, for a model's later tasks.

        Args:
            settings: As for `make`. Those that determine the model's structure cannot change.
            method: If given, it must be this plan's.
            addons: If given, they must be this plan's.
            recipe: If given, it must be this plan's.
        """
        values = self.to_dict()
        names = {"method": method, "addons": addons and _sort_addons(addons), "recipe": recipe}
        refuse_changed_settings(values, {key: name for key, name in names.items() if name})
        if "epochs" in settings:
            values = {key: values[key] for key in values if not _STAGE_EPOCHS.fullmatch(key)}
        revised = Plan.from_dict(values | dict(settings))
        revised_values = revised.to_dict()
        fixed_values = {key: values[key] for key in values if not _REVISABLE.fullmatch(key)}
        refuse_changed_settings(fixed_values, revised_values)
        changed_keys = _find_changed_keys(settings, self.to_dict(), revised_values)
        refuse_unused_settings(changed_keys, [revised_values], REVISION_RULES)
        return replace(revised, backbone_module=self.backbone_module)

    def build_stages(self, task: Task) -> list[Stage]:
        """Return the method's stages for `task`, extended by each add-on."""
        stages = self.method.stages(task)
        for addon in self.addons.values():
            stages = addon.extend(stages, task)
        return stages

    def encode_for_memory(self, images: Images) -> Images:
        """Return `images` compressed if the memory's size is in bytes, and otherwise unchanged."""
        if self.method.keeps_exemplars and self.settings.counts_bytes:
            return images.to_encoded(self.settings.quality)
        return images

    def compute_memory_budgets(self, images: Images, class_count: int) -> tuple[int, int]:
        """Return the number of images to hold out for each class, and the memory's capacity.

        Args:
            images: A task's images, as they would be stored.
            class_count: The number of outputs that share the memory.
        """
        if not self.method.keeps_exemplars:
            return 0, 0
        capacity = self.settings.get_memory_limit(class_count)
        image_count = capacity // int(get_memory_costs(images, self.settings).max())
        if image_count < class_count:
            raise UserError(
                f"The memory holds {image_count} images, too few for one of each of {class_count} "
                f"classes. Raise --memory to at least {class_count} images, or choose a method "
                "that keeps none."
            )
        fraction = self.settings.held_out
        held_out_per_class = min(int(image_count * fraction), MAX_HELD_OUT_COUNT) // class_count
        if fraction and image_count >= 2 * class_count:  # holding one out still leaves an exemplar
            held_out_per_class = max(1, held_out_per_class)
        return held_out_per_class, capacity

    def _check_addons(self) -> None:
        for name, addon in self.addons.items():
            incompatibility = addon.check_compatibility(type(self.method))
            if incompatibility:
                raise UserError(
                    f"The add-on {name} {incompatibility.format(self.method_name)}. "
                    f"Choose another method, or leave {name} out."
                )


def describe_differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Describe the keys that have other values in `given` than in `saved`; "" if none has."""
    changed_keys = [key for key in saved if key in given and saved[key] != given[key]]
    # A changed name also changes defaults, which would obscure the cause.
    changed_keys = [key for key in changed_keys if key in NAME_KEYS] or changed_keys
    return "; ".join(f"{key} was {saved[key]!r} and is now {given[key]!r}" for key in changed_keys)


def refuse_changed_settings(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise `UserError` if `given` has another value for a key of `saved`."""
    changes = describe_differences(saved, given)
    if changes:
        raise UserError(
            f"The model was started with other settings: {changes}. "
            "Leave that option out, or start a new model."
        )


def _sort_addons(addons: Sequence[str]) -> list[str]:
    return [addons] if isinstance(addons, str) else sorted(set(addons))


def _names_pretrained_weights(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` has a weights file, a timm weights tag, a Hub name or a path."""
    backbone = str(settings.get("backbone"))
    return bool(settings.get("weights")) or "." in backbone or "/" in backbone


def _list_known_keys(component_classes: Mapping[str, type[Component]]) -> list[str]:
    keys = list_setting_keys(Settings)
    for name, component_class in component_classes.items():
        keys += list_setting_keys(component_class, f"{name}.")
    return keys


def _expand_epochs(settings: Mapping[str, Any], known_keys: Sequence[str]) -> dict[str, Any]:
    """Replace the key "epochs" with the key of every stage that `settings` leaves out."""
    expanded = dict(settings)
    if "epochs" not in expanded:
        return expanded
    epochs = expanded.pop("epochs")
    return dict.fromkeys(filter(_STAGE_EPOCHS.fullmatch, known_keys), epochs) | expanded


def _find_changed_keys(
    settings: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> list[str]:
    """Return the keys of `settings` that do more than repeat the values `old`."""
    changed = {key for key in old if old[key] != new[key]}
    if any(_STAGE_EPOCHS.fullmatch(key) for key in changed):
        changed.add("epochs")
    return [key for key in settings if key in changed]
