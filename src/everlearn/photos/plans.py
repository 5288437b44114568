"""The plan of a new photo model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from everlearn.config.applicability import PHOTO_MODEL_RULES, refuse_unused_settings
from everlearn.learner.plan import Plan
from everlearn.nn.backbones.user_module import ModuleBackbone


def make_photo_plan(
    method: str,
    addons: Sequence[str] | None,
    recipe: str,
    settings: Mapping[str, Any],
    backbone: str | nn.Module | ModuleBackbone | None,
    defaults: Mapping[str, Any] | None = None,
) -> Plan:
    """Return `Plan.make` of the arguments. With `addons` None, `frozen` gets early exits."""
    defaults = dict(defaults or {})
    if addons is None and method == "frozen":
        addons = ["exits"]
        defaults.setdefault("exits.attach", "auto")
    plan = Plan.make(method, addons or (), recipe, settings, defaults=defaults, backbone=backbone)
    refuse_unused_settings(settings, [plan.to_dict()], PHOTO_MODEL_RULES)
    return plan


def list_requested_addons(plan: Plan) -> list[str] | None:
    """Return the argument `addons` for which `make_photo_plan` gives the add-ons of `plan`."""
    has_default_addons = (
        plan.method_name == "frozen"
        and list(plan.addons) == ["exits"]
        and plan.to_dict()["exits.attach"] != "on"
    )
    return None if has_default_addons else list(plan.addons)
