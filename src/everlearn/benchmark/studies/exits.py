"""The early-exit paper's experiments, and the values that it prints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from everlearn.benchmark.studies.rows import (
    CIFAR_B10,
    Figure,
    Row,
    Split,
    Study,
    make_score_figures,
)
from everlearn.config.recipes import make_step_schedule

_IMAGENET = Split("imagenet100", 10, 10)
# The plain last accuracy; then by budget, with exits alone and with TLC too.
_ACCURACIES: dict[tuple[Split, str], tuple[float, dict[float, float], dict[float, float]]] = {
    (CIFAR_B10, "icarl"): (41.23, {1: 38.80, 0.75: 36.81}, {1: 47.98, 0.75: 46.22, 0.5: 37.98}),
    (CIFAR_B10, "bic"): (46.94, {}, {1: 49.10, 0.75: 47.58}),
    (CIFAR_B10, "lwf"): (25.03, {}, {1: 30.10, 0.75: 29.81}),
    (_IMAGENET, "icarl"): (38.92, {1: 36.58, 0.8: 34.34}, {1: 51.90, 0.8: 49.52}),
    (_IMAGENET, "bic"): (50.86, {}, {1: 55.38, 0.8: 53.28}),
    (_IMAGENET, "lwf"): (24.60, {}, {1: 29.68, 0.8: 29.92}),
}
_OPTIMIZER = {
    "batch_size": 128,
    "lr": 0.1,
    "decay_factor": 0.1,
    "momentum": 0,
    "weight_decay": 0,
    "max_grad_norm": 100,
}
_EXIT_PROTOCOL = {
    **make_step_schedule("first", 200, 60, 120, 160),
    **make_step_schedule("later", 200, 60, 120, 160),
    **{f"{stage}.{key}": _OPTIMIZER[key] for stage in ("first", "later") for key in _OPTIMIZER},
    "exemplars": "random",
    "augment.resized_crop": True,
    "augment.brightness": 0,
}
_EXIT_METHOD_SETTINGS: dict[str, dict[str, Any]] = {
    "icarl": {"icarl.sigmoid": True, "icarl.distillation": 0.5},
    "lwf": {"lwf.taskwise": True, "lwf.distillation": 0.5, "lwf.freeze_old_heads": True},
    "ancl": {"ancl.momentum": 0.9, "ancl.weight_decay": 5e-4, "ancl.max_grad_norm": 1},
    "derpp": {"later.batch_size": 64},  # and twice as many exemplars
    "bic": {
        "held_out": 0.1,
        "bic.distillation": 2,
        "bic.use_held_out": True,
        "bic.augmented_copies": 20,
        "bic.shift_penalty": 0.05,
    },
}
_EXIT_NOTE = (
    "The settings are those of the authors' code, which was rewritten after the figures were "
    "made. The published CIFAR-100 values are means of three seeds."
)
_EXIT_METHOD_NOTES = {
    "icarl": [
        "The paper does not say whether linear heads or class means predict, so each published "
        "value is shown beside both. At most one of the two is like for like."
    ],
    "bic": ["The bias correction is fitted to convergence; the authors fit it by SGD."],
}
# The later version's loss weights for ten tasks, by backbone and method: plain, and with exits.
_LATER_WEIGHTS = {
    "resnet32-projected": {
        "ancl": ((1, 2), (1, 1)),
        "derpp": ((0.5, 0.5), (0.5, 1)),
        "lode": ((1, 0.1), (4, 0.5)),
    },
    "vgg19-32px": {
        "ancl": ((1, 1), (1, 1)),
        "derpp": ((0.5, 0.5), (0.5, 1)),
        "lode": ((4, 0.1), (3, 0.5)),
    },
    "wrn16-2": {
        "ancl": ((1, 2), (1, 1)),
        "derpp": ((0.5, 0.5), (0.1, 0.5)),
        "lode": ((1, 0.1), (3, 0.5)),
    },
}
_LATER_WEIGHT_KEYS = {
    "ancl": ("ancl.distillation", "ancl.auxiliary"),
    "derpp": ("derpp.alpha", "derpp.beta"),
    "lode": ("lode.within", "lode.between"),
}
_LATER_BUDGETS = (1, 0.8, 0.6)
_LATER_NOTE = "The settings are those of the authors' code. No published values are included."
_SHARED_BATCH_NOTE = (
    "New images and exemplars share one forward pass, and so their BatchNorm statistics. The "
    "authors run them separately."
)


def _get_exit_protocol(split: Split, method: str, with_exits: bool) -> dict[str, Any]:
    """Return the settings of the early-exit authors' code for `method` on `split`."""
    settings = dict(_EXIT_PROTOCOL)
    if split == CIFAR_B10:
        settings["backbone"] = "resnet32-projected"
    if with_exits:  # the authors train on the whole memory
        settings |= {"held_out": 0, "exits.tlc_augment": True}
    settings |= _EXIT_METHOD_SETTINGS.get(method, {})
    if split == CIFAR_B10 and method == "bic" and not with_exits:
        settings["bic.distillation"] = 3
    return settings


def _make_exit_table_rows() -> Iterator[Row]:
    for (split, method), (plain, alone, corrected) in _ACCURACIES.items():
        plain_figures = [Figure("last", None, "last", plain)]
        views: list[tuple[str, str | None, dict[float, float]]] = [
            ("without TLC", "without_tlc", alone),
            ("with TLC", None, corrected),
        ]
        if method == "icarl":  # the paper does not say which classifier its figures come from
            plain_figures.append(Figure("class means, last", "nme", "last", plain))
            views.append(("class means, without TLC", "nearest_mean_without_tlc", alone))
            views.append(("class means, with TLC", "nearest_mean", corrected))
        figures = [
            Figure(f"{label}, budget {budget}", view, budget, values.get(budget))
            for label, view, values in views
            for budget in corrected
        ]
        notes = [_EXIT_NOTE, *_EXIT_METHOD_NOTES.get(method, [])]
        protocol = _get_exit_protocol(split, method, with_exits=False)
        yield Row(split, method, [], plain_figures, paper_settings=protocol, notes=notes)
        protocol = _get_exit_protocol(split, method, with_exits=True)
        settings = {"exits.tlc": "on"} | ({"icarl.nearest_mean": True} if method == "icarl" else {})
        yield Row(
            split,
            method,
            ["exits"],
            figures,
            settings=settings,
            paper_settings=protocol,
            notes=notes,
        )


def _make_later_row(backbone: str, method: str, with_exits: bool) -> Row:
    weights = _LATER_WEIGHTS[backbone][method][with_exits]
    protocol = _get_exit_protocol(CIFAR_B10, method, with_exits)
    protocol |= zip(_LATER_WEIGHT_KEYS[method], weights, strict=True)
    notes = [_LATER_NOTE] if method == "ancl" else [_LATER_NOTE, _SHARED_BATCH_NOTE]
    row = Row(CIFAR_B10, method, [], [Figure("last", None, "last")], notes=notes)
    if backbone != protocol["backbone"]:
        row = replace(row, variant=backbone, settings={"backbone": backbone})
    if with_exits:
        protocol["exits.tlc_augment"] = False
        if backbone == "wrn16-2":
            protocol["exits.heads"] = "published-quarter"
        figures = [Figure("last, without early exit", None, "last")]
        figures += [Figure(f"budget {budget}", None, budget) for budget in _LATER_BUDGETS]
        settings = {**row.settings, "exits.tlc": "off"}
        row = replace(row, addons=["exits"], figures=figures, settings=settings)
    return replace(row, paper_settings=protocol)


def _make_later_rows() -> Iterator[Row]:
    for backbone, methods in _LATER_WEIGHTS.items():
        for method in methods:
            yield _make_later_row(backbone, method, with_exits=False)
            row = _make_later_row(backbone, method, with_exits=True)
            yield row
            if not row.variant:
                settings = {**row.settings, "exits.detach": True}
                yield replace(row, variant="linear-probing", settings=settings)


EXIT_STUDIES = {
    "exits-table": Study("Early exits with and without TLC", [*_make_exit_table_rows()]),
    "exits-overthinking": Study(
        "Overthinking and forgetting by exit, against joint training",
        [
            Row(
                CIFAR_B10,
                method,
                ["exits"],
                make_score_figures(),
                paper_settings=_get_exit_protocol(CIFAR_B10, method, with_exits=True),
            )
            for method in ("finetune", "lwf", "replay", "icarl", "bic", "joint")
        ],
    ),
    "exits-auxiliary": Study(
        "Auxiliary classifiers on ANCL, DER++ and LODE, on three backbones", [*_make_later_rows()]
    ),
}
