"""A plan as a model stores it: without local paths, and possibly older than some settings."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from everlearn import registry
from everlearn.config.recipes import REPLACED_DEFAULTS
from everlearn.config.setting_keys import NAME_KEYS, find_field
from everlearn.errors import ModelFormatError
from everlearn.learner.plan import Plan, describe_differences, refuse_changed_settings
from everlearn.nn.backbones.factory import find_local_weights
from everlearn.storage import Json

WEIGHTS_HASH = "weights_sha256"
# A setting that a stored plan predates takes its field's default, with these exceptions.
_LEGACY_VALUES = {"fit": "crop"}
# A setting that was split from another takes that one's value.
_SPLIT_FROM = {"balanced.taught_smoothing": "balanced.smoothing"}


def describe_for_storage(plan: Plan, previous: Mapping[str, Any] | None = None) -> Json:
    """Return `plan.to_dict()` with the file name and SHA-256 of local weights for their path.

    Args:
        plan: The plan to store.
        previous: The stored plan of the model's current version. Only the first task reads the
            weights, so later versions inherit its hash.
    """
    values = _remove_directories(plan.to_dict())
    if previous:
        return values | {key: previous[key] for key in previous.keys() & {WEIGHTS_HASH}}
    settings = plan.settings
    return values | _hash_weights(settings.backbone, settings.weights)


def restore_plan(stored: Mapping[str, Any]) -> Plan:
    """Return the plan that `stored` describes. No value comes from the current recipes."""
    plan = _make_with_current_defaults(stored)
    return apply_legacy_values(stored, plan)


def apply_legacy_values(stored: Mapping[str, Any], plan: Plan) -> Plan:
    """Return `plan`, with each setting that `stored` predates at the value it was trained with."""
    legacy = _get_legacy_values(stored, plan) | _get_replaced_defaults(stored, plan.to_dict())
    if not legacy:
        return plan
    return replace(Plan.from_dict(plan.to_dict() | legacy), backbone_module=plan.backbone_module)


def find_plan_changes(stored: Mapping[str, Any], plan: Plan) -> str:
    """Describe how `plan` differs from `stored`; empty if it does not.

    Keys of `stored` that are not settings of `plan` are ignored.
    """
    return compare_stored_plans(stored, describe_for_storage(plan))


def compare_stored_plans(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """As `find_plan_changes`, where `given` is a result of `describe_for_storage`."""
    changed_names = describe_differences({key: stored[key] for key in NAME_KEYS}, given)
    if changed_names:
        return changed_names
    stored = _remove_directories({key: stored[key] for key in stored if key in given})
    given = {**given, **_get_replaced_defaults(stored, given)}
    if stored.keys() != given.keys():
        # A caller who leaves a newer setting at its recipe's value has not asked for a change.
        plan = _make_with_current_defaults(stored)
        defaults = plan.to_dict()
        for key, value in apply_legacy_values(stored, plan).to_dict().items():
            if key not in stored and given.get(key) != defaults[key]:
                stored[key] = value
    return describe_differences(stored, _match_weights(stored, given))


def omit_unchanged_weights(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Json:
    """Return `settings` without `backbone` and `weights`, which must match the plan `stored`.

    Raises:
        UserError: `settings` names other weights than those that the model was started from.
    """
    keys = settings.keys() & {"backbone", "weights"}
    if not keys:
        return dict(settings)
    given: Json = {"backbone": stored["backbone"], "weights": None}
    given |= {key: settings[key] and str(settings[key]) for key in keys}
    given = _remove_directories(given) | _hash_weights(given["backbone"], given["weights"])
    redacted = _remove_directories(stored)
    given = _match_weights(redacted, given)
    if "weights" not in keys:
        del given["weights"]
    refuse_changed_settings(redacted, given)
    return {key: value for key, value in settings.items() if key not in keys}


def _hash_weights(backbone: str, weights: str | None) -> Json:
    path = find_local_weights(backbone, weights)
    if path is None:
        return {}
    with path.open("rb") as file:
        return {WEIGHTS_HASH: hashlib.file_digest(file, "sha256").hexdigest()}


def _match_weights(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Json:
    """Return `given` with the stored name of its weights if it is the same file, renamed."""
    key = "weights" if given["weights"] else "backbone"
    if (
        stored.get(key)
        and WEIGHTS_HASH in stored
        and stored[WEIGHTS_HASH] == given.get(WEIGHTS_HASH)
    ):
        return {**given, key: stored[key]}
    return dict(given)


def _remove_directories(values: Mapping[str, Any]) -> Json:
    result = dict(values)
    if values.get("weights"):
        result["weights"] = Path(values["weights"]).name
    backbone = values.get("backbone")
    if isinstance(backbone, str) and not backbone.startswith(("hf-hub:", "hf_hub:")):
        result["backbone"] = Path(os.path.normpath(backbone.removeprefix("local-dir:"))).name or "."
    return result


def _make_with_current_defaults(stored: Mapping[str, Any]) -> Plan:
    for key in NAME_KEYS:
        if key not in stored:
            raise ModelFormatError(f"plan.{key} is missing")
    return Plan.from_dict({key: stored[key] for key in stored if key != WEIGHTS_HASH})


def _get_legacy_values(stored: Mapping[str, Any], plan: Plan) -> Json:
    values: Json = {}
    current = plan.to_dict()
    for key in current:
        if key in stored:
            continue
        if key in _LEGACY_VALUES:
            values[key] = _LEGACY_VALUES[key]
        elif key in _SPLIT_FROM:
            values[key] = current[_SPLIT_FROM[key]]
        else:
            values[key] = _get_field_default(plan, key)
    return values


def _get_replaced_defaults(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Json:
    """Return the defaults of an earlier release's plan `stored` that are replaced in `given`."""
    if stored.keys() >= given.keys():
        return {}
    replaced = dict(REPLACED_DEFAULTS.get(given["recipe"], {}))
    replaced |= registry.load_component("methods", given["method"]).replaced_defaults
    for name in given["addons"]:
        replaced |= registry.load_component("addons", name).replaced_defaults
    return {
        key: stored[key]
        for key, defaults in replaced.items()
        if (stored.get(key), given.get(key)) == defaults
    }


def _get_field_default(plan: Plan, key: str) -> Any:
    components = {plan.method_name: plan.method, **plan.addons}
    name, _, component_key = key.partition(".")
    if name in components and component_key:
        owner, field = find_field(components[name], component_key)
    else:
        owner, field = find_field(plan.settings, key)
    if field.is_required():
        raise ModelFormatError(f"plan.{key} is missing")
    return field.get_default(call_default_factory=True, validated_data=dict(owner))
