"""Recipes: named defaults for the settings. Methods, add-ons and users override them."""

from typing import Any


def make_step_schedule(stage: str, epochs: int, *milestones: int) -> dict[str, Any]:
    """Return the settings of a step schedule.

    Args:
        stage: "first" or "later".
        epochs: The number of epochs.
        milestones: The epochs at which the learning rate decays.
    """
    return {
        f"{stage}.epochs": epochs,
        f"{stage}.milestones": [milestone / epochs for milestone in milestones],
    }


def get_default_method(recipe: str | None) -> str:
    """Return the name of the method to use if only `recipe` is given, or neither."""
    return "analytic" if recipe == "quick" else "balanced"


def _for_both_stages(**values: Any) -> dict[str, Any]:
    return {f"{stage}.{key}": values[key] for stage in ("first", "later") for key in values}


PRETRAINED = {"backbone": "convnext_tiny.fb_in22k", "pretrained": True}
_FAST = {
    "backbone": "ours",
    **_for_both_stages(batch_size=64, lr=0.15, nesterov=True, weight_decay=5e-4),
    **_for_both_stages(warmup=0.05, decay="linear", cropped=0.6),
    "first.epochs": 45,
    "first.filter_lr": 0.05,
    "later.epochs": 13,
    "later.filter_lr": 0.025,
    "mirror": True,
    "mirror_margin": 0.75,
    "augment.shift": 3,
    "augment.fill": "reflect",
    "augment.brightness": 0.1,
    "augment.contrast": 0.15,
}
RECIPES: dict[str, dict[str, Any]] = {
    "fast": _FAST,
    "quick": {**_FAST, "first.epochs": 20, "later.epochs": 6, "mirror_margin": 1.0},
    "best": {
        **_FAST,
        "backbone": "ours-deep",
        **_for_both_stages(batch_size=128),
        "first.epochs": 90,
        "later.epochs": 70,
        "later.most_images": 490_000,
        "later.weight_decay": 2e-4,
        "augment.auto": True,
        "augment.auto_until": 0.9,
    },
    "locked": {
        **_FAST,
        "locked": 1,
        "first.epochs": 25,
        "later.epochs": 3,
        "later.optimiser": "adamw",
        "later.lr": 0.01,
        "later.cropped": 0,
    },
    "pretrained": {
        **PRETRAINED,
        "locked": 0.67,
        "memory": "50MB",
        "held_out": 0.2,
        **_for_both_stages(epochs=2, batch_size=16, optimiser="adamw", lr=3e-3, backbone_lr=1e-4),
        **_for_both_stages(weight_decay=0.01, warmup=0.1, decay="linear"),
        "augment.shift": 24,
        "augment.fill": "reflect",
        "augment.brightness": 0.15,
        "augment.contrast": 0.15,
    },
    "paper": {
        "backbone": "resnet32",
        **_for_both_stages(lr=0.1, decay="steps"),
        **make_step_schedule("first", 200, 60, 120, 170),
        **make_step_schedule("later", 170, 80, 120),
        "first.weight_decay": 5e-4,
        "later.weight_decay": 2e-4,
        "augment.shift": 4,
        "augment.fill": "zero",
        "augment.brightness": 63 / 255,
        "augment.contrast": 0,
    },
}

# By recipe, as `Component.replaced_defaults`. A setting that the release lacks needs no entry.
REPLACED_DEFAULTS: dict[str, dict[str, tuple[Any, Any]]] = {}

# An add-on's settings for one method. Those of inter-intra are the published ones.
PAIRINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("frozen", "exits"): {"exits.fallback": "weighted"},
    ("analytic", "exits"): {"exits.fallback": "last"},  # it reads the other exits' features too
    ("adapted", "exits"): {"exits.fallback": "last"},
    ("wa", "inter-intra"): {"inter-intra.intra": 1 / 3},
    ("replay", "inter-intra"): {"inter-intra.intra": 0.5},
    ("bic", "inter-intra"): {
        "inter-intra.inter": 0.5,
        "inter-intra.intra": 0.5,
        "inter-intra.by_share": True,
    },
}
