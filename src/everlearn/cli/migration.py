"""The commands that create a model from an existing classifier: import and rebuild."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import everlearn
from everlearn.cli import photo_tables
from everlearn.cli.display import format_number, print_result, print_table
from everlearn.cli.options import (
    Add,
    AsJson,
    Device,
    Model,
    Overrides,
    Precision,
    Weights,
    make_choice_option,
    parse_overrides,
)
from everlearn.cli.photos import Check, CheckLabels, Classes, Encoding, LabelColumn, PathColumn
from everlearn.cli.progress_bars import ProgressBars
from everlearn.photos.results import ImportResult, RebuildResult
from everlearn.text import format_count

_MAX_CHANGED_CLASSES = 10


def import_checkpoint(
    model: Model,
    checkpoint: Annotated[
        Path, Argument(help="A timm or torchvision classifier's weights, with its head.")
    ],
    photos: Annotated[
        Path, Option(metavar="DIR", help="Unlabelled photos of its classes, which it labels.")
    ],
    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Its architecture's name in timm or torchvision.",
            show_default="identified from the checkpoint",
        ),
    ] = None,
    class_names: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The class of each output, as text, CSV or JSON.",
            show_default="those in the checkpoint",
        ),
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of --class-names, such as cp932.")
    ] = None,
    min_confidence: Annotated[
        float, Option(metavar="FRACTION", help="Skip photos that the head labels less confidently.")
    ] = 0,
    method: Annotated[str | None, make_choice_option("methods", "The method.", "frozen")] = None,
    add: Add = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Create a model from your trained classifier, and keep its classes."""
    from everlearn.cli import preflight

    settings = parse_overrides(overrides)
    preflight.check_model(model, precision, may_be_new=True)
    preflight.check_plan_options(method, add, None, settings)
    preflight.check_checkpoint(checkpoint, photos)
    with ProgressBars() as progress:
        photo_model = everlearn.PhotoModel(model, device=device, precision=precision)
        result = photo_model.import_checkpoint(
            checkpoint,
            photos,
            backbone=backbone,
            class_names=class_names,
            encoding=encoding,
            min_confidence=min_confidence,
            method=method,
            addons=add,
            settings=settings,
            progress=progress,
        )
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        _print_import(result)


def _print_import(result: ImportResult) -> None:
    photo_tables.print_update(result)
    class_count = len(result["learned"]) + len(result["missing"])
    print_result(
        f"It has {len(result['learned'])} of the checkpoint's {class_count} classes, on the "
        f"backbone {result['backbone']}. The head's mean confidence was {result['confidence']:.0%}."
    )
    if result["estimate"]:
        print_result("The accuracy above is measured against the head's labels, not true ones.")
    if result["missing"]:
        print_table(["classes with no photo"], ([name] for name in result["missing"]))


def rebuild(
    model: Model,
    photos: Annotated[
        list[Path],
        Argument(metavar="PHOTOS...", help="Directories or files that include the learned photos."),
    ],
    backbone: Annotated[
        str, Option(metavar="NAME", help="The new backbone, as for the command learn.")
    ],
    out: Annotated[Path, Option(metavar="NEW_MODEL", help="The new model's directory.")],
    weights: Weights = None,
    check: Check = None,
    check_labels: CheckLabels = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    method: Annotated[
        str | None, make_choice_option("methods", "The new method.", "the model's")
    ] = None,
    add: Annotated[
        list[str] | None, make_choice_option("addons", "An add-on. Repeatable.", "the model's")
    ] = None,
    recipe: Annotated[
        str | None, make_choice_option("recipes", "The new recipe.", "the model's")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Learn a model's photos and classes again on another backbone, and compare the two."""
    from everlearn.cli import preflight

    settings = parse_overrides(overrides, weights=weights)
    preflight.check_model(model, precision)
    preflight.check_plan_options(method, add, recipe, settings)
    preflight.check_labelled_photos(
        model, classes, encoding, path_column, label_column, check=check, check_labels=check_labels
    )
    with ProgressBars() as progress:
        result = everlearn.PhotoModel(model, device=device, precision=precision).rebuild(
            photos,
            backbone=backbone,
            out=out,
            check=check,
            check_labels=check_labels,
            classes=classes,
            encoding=encoding,
            path_column=path_column,
            label_column=label_column,
            method=method,
            addons=add,
            recipe=recipe,
            settings=settings,
            progress=progress,
        )
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        _print_rebuild(result)


def _print_rebuild(result: RebuildResult) -> None:
    if result["missing"]:
        print_result(f"Not found or unreadable: {format_count(len(result['missing']), 'photo')}.")
        rows = [
            [photo["hash"], photo["label"], photo["source"] or "n/a"] for photo in result["missing"]
        ]
        print_table(["hash", "label", "source"], rows, numbers=())
    if result["lost_classes"]:
        print_table(["classes with no photo"], ([name] for name in result["lost_classes"]))
    _print_changed_classes(result)
    scores = [
        [
            name,
            score["backbone"],
            format_number(score["photos_per_second"], ".0f"),
            format_number(score["accuracy"]),
            score["images"],
            score["measure"] or "n/a",
        ]
        for name, score in (("old", result["old"]), ("new", result["new"]))
    ]
    print_table(
        ["model", "backbone", "photos/s", "accuracy", "photos", "measure"], scores, (2, 3, 4)
    )
    print_result(
        f"{result['out']} learned {format_count(sum(result['learned'].values()), 'photo')} of "
        f"{format_count(len(result['learned']), 'class')}. Ignored: "
        f"{format_count(result['unused'], 'photo')} that the old model had not learned."
    )


def _print_changed_classes(result: RebuildResult) -> None:
    changes = []
    for name, old_score in result["old"]["classes"].items():
        before = old_score["accuracy"]
        after = result["new"]["classes"][name]["accuracy"]
        if before is not None and after is not None and after < before:
            changes.append((after - before, name, before, after))
    if changes:
        print_result(f"Accuracy is lower for {format_count(len(changes), 'class')}. The worst:")
        rows = [
            [name, format_number(before), format_number(after)]
            for _, name, before, after in sorted(changes)[:_MAX_CHANGED_CLASSES]
        ]
        print_table(["class", "old", "new"], rows)
