"""Rules for refusing a setting that has no effect with a method, add-ons and other settings."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from everlearn import registry
from everlearn.errors import UserError

Values = Mapping[str, Any]  # the result of `Plan.to_dict`
_CLOSED_FORM_METHODS = ("simplecil", "ranpac", "fecam", "acil", "fetril")
_TRANSFORMER_METHODS = ("l2p", "dualprompt", "coda-prompt", "ease", "rsiat", "adapted")


class Rule(NamedTuple):
    """Settings whose key matches `pattern` have no effect on a plan for which `applies` holds."""

    pattern: str
    reason: str  # "{method}" stands for the method's name
    applies: Callable[[Values], object]


def _keeps_exemplars(values: Values) -> bool:
    return registry.load_component("methods", values["method"]).keeps_exemplars


def _has_plugin_stages(values: Values) -> bool:
    """Whether a plugin's method or add-on is in use, which may read any setting."""
    return any(registry.is_plugin("addons", name) for name in values["addons"]) or (
        registry.is_plugin("methods", values["method"])
    )


def _is_gradient_free(values: Values) -> bool:
    uses_gradients = registry.load_component("methods", values["method"]).uses_gradients
    if values["method"] == "ranpac":
        uses_gradients = values["ranpac.adapter"]
    elif values["method"] == "adapted":
        uses_gradients = values["adapted.adapt_trunk"] or values["adapted.branch_blocks"]
    elif values["method"] in _CLOSED_FORM_METHODS and values["pretrained"]:
        uses_gradients = False
    return not (uses_gradients or _has_plugin_stages(values))


def _has_foreign_backbone(values: Values) -> bool:
    name = values["backbone"]
    is_listed = name in registry.REGISTRY["backbones"]
    return values["pretrained"] or not is_listed or registry.is_plugin("backbones", name)


def _has_no_teacher(values: Values) -> bool:
    method = values["method"]
    if method in ("replay", "er", "lode", "derpp", "gdumb", "joint"):
        return True
    return method in ("balanced", "icarl", "dakd", "ssil") and not values[f"{method}.distillation"]


def _make_schedule_rules(stage: str) -> list[Rule]:
    """Return the rules for the schedule `stage`, "first" or "later"."""
    return [
        Rule(
            rf"{stage}\.(milestones|decay_factor)",
            f"{stage}.decay is not steps",
            lambda values: values[f"{stage}.decay"] != "steps",
        ),
        Rule(
            rf"{stage}\.nesterov",
            f"it needs {stage}.optimiser=sgd and {stage}.momentum above 0",
            lambda values: values[f"{stage}.optimiser"] != "sgd" or not values[f"{stage}.momentum"],
        ),
        Rule(
            rf"{stage}\.cropped",
            "mkd, and timm or plugin backbones, train on whole images",
            lambda values: values["method"] == "mkd" or _has_foreign_backbone(values),
        ),
        Rule(
            rf"{stage}\.(filter_lr|backbone_lr)",
            "locked=1 freezes the whole backbone",
            lambda values: (
                values["locked"] == 1
                and (stage == "later" or values["pretrained"])
                and registry.load_component("methods", values["method"]).single_backbone
                and not (values["addons"] or _has_plugin_stages(values))
            ),
        ),
    ]


RULES = (
    Rule(
        "held_out|exemplars",
        "{method} keeps no exemplars",
        lambda values: not _keeps_exemplars(values),
    ),
    Rule("memory", "memory_per_class replaces it", lambda values: values["memory_per_class"]),
    Rule("exemplars", "joint keeps every image", lambda values: values["method"] == "joint"),
    Rule(
        r"locked|(first|later)\..*|augment\.(?!flip).*|exits\.(weight|progressive|detach|tlc.*)",
        "{method} trains nothing by gradient descent",
        _is_gradient_free,
    ),
    Rule(
        r"augment\.flip",
        "{method} trains nothing by gradient descent, and mirror is false",
        lambda values: _is_gradient_free(values) and not values["mirror"],
    ),
    Rule(
        r"locked|later\..*",
        "{method} trains only in the first task, and then freezes the backbone",
        lambda values: values["method"] in _CLOSED_FORM_METHODS and not _has_plugin_stages(values),
    ),
    Rule(
        r"exits\.tlc.*",
        "the heads of {method} are solved in closed form, and need no correction",
        lambda values: values["method"] in _CLOSED_FORM_METHODS,
    ),
    Rule(
        r"exits\.heads",
        "the exits of {method} are always of the kind mean",
        lambda values: (
            values["method"] in ("frozen", *_CLOSED_FORM_METHODS)
            and values["exits.heads"] != "mean"
        ),
    ),
    Rule(
        r"locked|(first|later)\.(backbone_lr|filter_lr)",
        "{method} trains only its prompts or adapters and its head, at the learning rate lr",
        lambda values: values["method"] in _TRANSFORMER_METHODS,
    ),
    Rule(
        r"rsiat\.projector_gradient_scale",
        "later.optimiser is adamw, which normalizes the gradients",
        lambda values: values["later.optimiser"] == "adamw",
    ),
    Rule(
        r"rsiat\.projector_gradient_scale",
        "rsiat.projection_weight and rsiat.separation_weight are 0",
        lambda values: not (values["rsiat.projection_weight"] or values["rsiat.separation_weight"]),
    ),
    Rule(
        r"exits\.(heads|weight|progressive|detach|tlc.*)",
        "the exits of adapted read the class token, and are solved in closed form",
        lambda values: values["method"] == "adapted",
    ),
    Rule(
        r"adapted\.head_stride",
        "adapted.head_blocks is 1",
        lambda values: values["adapted.head_blocks"] == 1,
    ),
    Rule(r"adapted\.rank", "{method} trains nothing by gradient descent", _is_gradient_free),
    Rule(
        r"later\..*",
        "adapted.branch_blocks is 0, so later tasks train nothing",
        lambda values: values.get("adapted.branch_blocks") == 0,
    ),
    Rule(
        r"later\.cutmix_every",
        "adapted trains later tasks on the tokens of unaugmented images",
        lambda values: values["method"] == "adapted",
    ),
    Rule(
        r"first\.cutmix_every|augment\.(?!flip).*",
        "adapted.adapt_trunk is false, so all tasks train on the tokens of unaugmented images",
        lambda values: values.get("adapted.adapt_trunk") is False,
    ),
    Rule(
        r"ranpac\.adapter_width",
        "ranpac.adapter is false",
        lambda values: not values["ranpac.adapter"],
    ),
    Rule(
        "resize",
        "only a pretrained backbone has its own input size",
        lambda values: not values["pretrained"] and values["resize"] != "bilinear",
    ),
    Rule(
        r"later\..*|exits\.(weight|progressive|detach|tlc.*)",
        "analytic trains only the last exit, and only in the first task",
        lambda values: values["method"] == "analytic" and not _has_plugin_stages(values),
    ),
    Rule(
        "locked",
        "analytic freezes the whole backbone after the first task",
        lambda values: values["method"] == "analytic" and not values["pretrained"],
    ),
    Rule(
        r"exits\.heads",
        "on a built-in backbone, the exits of analytic read the moments of its blocks",
        lambda values: values["method"] == "analytic" and not _has_foreign_backbone(values),
    ),
    Rule(
        r"later\..*",
        "gdumb trains every task with the settings first.*",
        lambda values: values["method"] == "gdumb" and set(values["addons"]) <= {"exits"},
    ),
    *_make_schedule_rules("first"),
    *_make_schedule_rules("later"),
    Rule("mirror_margin", "mirror is false", lambda values: not values["mirror"]),
    Rule(
        "mirror|mirror_margin", "augment.flip is false", lambda values: not values["augment.flip"]
    ),
    Rule(r"augment\.fill", "augment.shift is 0", lambda values: not values["augment.shift"]),
    Rule(
        r"augment\.auto_until", "augment.auto is false", lambda values: not values["augment.auto"]
    ),
    Rule(
        r"(balanced|mkd)\.temperature|lwf\.taskwise|icarl\.sigmoid",
        "{method}.distillation is 0",
        lambda values: not values[f"{values['method']}.distillation"],
    ),
    Rule(
        r"(balanced|icarl|lwf|ancl|dakd|ssil)\.(distillation|temperature|taskwise)",
        "the add-on inter-intra replaces the distillation of {method}",
        lambda values: "inter-intra" in values["addons"] and not values.get("icarl.sigmoid"),
    ),
    Rule(
        r"dlc\.(gate_width|importance)", "dlc.gate is false", lambda values: not values["dlc.gate"]
    ),
    Rule(r"dlc\.(rank|alpha)", "dlc.plugins is 0", lambda values: not values["dlc.plugins"]),
    Rule(r"dlc\.distillation", "{method} has no teacher here", _has_no_teacher),
    Rule(
        r"dlc\.recalibrate",
        "{method} has no correction to repeat, as wa, bic and podnet have",
        lambda values: (
            values["method"] not in ("wa", "bic", "podnet") and not _has_plugin_stages(values)
        ),
    ),
    Rule(r"exits\..*", "exits.attach is off", lambda values: values["exits.attach"] == "off"),
    Rule(r"exits\.progressive", "exits.weight is 0", lambda values: not values["exits.weight"]),
    Rule(r"exits\.tlc_augment", "exits.tlc is off", lambda values: values["exits.tlc"] == "off"),
)
# For a model that resizes photos itself. A benchmark's loader does that instead.
LEARNER_RULES = (
    *RULES,
    Rule(
        "photo_size",
        "a pretrained backbone has its own input size",
        lambda values: (
            values["pretrained"]
            and not registry.is_plugin("backbones", values["backbone"])
            and not values["backbone"].startswith("module:")
        ),
    ),
)
# A comparison gives one memory limit and one epoch count to every method, and a method that needs
# neither keeps within both. For a single photo model, they show that another method was meant.
PHOTO_MODEL_RULES = (
    Rule(
        "memory|memory_per_class",
        "{method} keeps no exemplars",
        lambda values: not _keeps_exemplars(values),
    ),
    Rule("epochs", "{method} trains nothing by gradient descent", _is_gradient_free),
)
REVISION_RULES = (
    *LEARNER_RULES,
    *PHOTO_MODEL_RULES,
    Rule(
        r"first\..*|dlc\.first_epochs",
        "the model has learned its first task, and the settings later.* apply",
        lambda values: values["method"] != "gdumb" and not _has_plugin_stages(values),
    ),
)
BENCHMARK_RULES = (
    *RULES,
    Rule(
        "quality",
        "only a memory that is given in bytes is compressed",
        lambda values: (
            not _keeps_exemplars(values)
            or isinstance(values["memory"], int)
            or values["memory_per_class"]
        ),
    ),
)
# The settings that cannot distinguish two runs of a sweep.
SWEEP_RULES = (*BENCHMARK_RULES, *PHOTO_MODEL_RULES)


def refuse_unused_settings(
    keys: Iterable[str], plans: Sequence[Values], rules: Sequence[Rule]
) -> None:
    """Raise UserError if one of `keys` has no effect on any of `plans`.

    A value that turns something off (0, false, "off", none or empty) is always accepted.

    Args:
        keys: The settings that the user gave.
        plans: The description of each plan that received them.
        rules: The conditions under which a setting has no effect.
    """
    for key in keys:
        receiving_plans = [values for values in plans if key in values or key == "epochs"]
        reasons = [find_unused_reason(key, values, rules) for values in receiving_plans]
        if reasons and all(reasons):
            raise UserError(f"The setting {key} has no effect: {reasons[0]}. Leave it out.")


def find_unused_reason(key: str, values: Values, rules: Sequence[Rule]) -> str | None:
    """Return why `key` has no effect on the plan `values` under `rules`, or None if accepted."""
    if key in values and (not values[key] or values[key] == "off"):
        return None
    for rule in rules:
        if re.fullmatch(rule.pattern, key) and rule.applies(values):
            return rule.reason.format(method=values["method"])
    return None
