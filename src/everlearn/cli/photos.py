"""The commands that take photos."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

import everlearn
from everlearn.cli import export_summary, photo_tables
from everlearn.cli.display import print_skipped, print_status
from everlearn.cli.options import (
    Add,
    AsJson,
    Backbone,
    Device,
    Epochs,
    Memory,
    Model,
    Overrides,
    Precision,
    Recipe,
    Weights,
    make_choice_option,
    parse_overrides,
)
from everlearn.cli.progress_bars import ProgressBars
from everlearn.config.settings import MAX_DROP, check_max_drop
from everlearn.errors import UpdateRefused
from everlearn.photos.results import RegressionResult

Photos = Annotated[Path, Argument(help="A directory with a subdirectory of photos for each class.")]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="A label file, which gives each photo's class.")
]
Classes = Annotated[
    str | None,
    Option(metavar="top|leaf", help="Which level of nested directories names the class."),
]
Check = Annotated[
    Path | None, Option(metavar="PHOTOS", help="Labelled photos on which to measure accuracy.")
]
CheckLabels = Annotated[Path | None, Option(metavar="FILE", help="A label file for --check.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The label file's encoding, such as cp932.")
]
PathColumn = Annotated[
    str | None, Option(metavar="NAME", help="The label file's column of file names.")
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The label file's column of class names.")
]
Compute = Annotated[
    float | None,
    Option(metavar="FRACTION", help="With exits: the fraction of multiply-adds to use, as 0.7."),
]
MaxDisagreement = Annotated[
    float | None,
    Option(
        metavar="PERCENT",
        help="With exits: how often a label may differ from the full network's.",
    ),
]
MaxDrop = Annotated[
    float,
    Option(metavar="POINTS", help="The largest accepted drop in the known classes' accuracy."),
]


@contextmanager
def print_refusal(as_json: bool) -> Iterator[None]:
    """Print the regression check of an `UpdateRefused`, which then propagates."""
    try:
        yield
    except UpdateRefused as refusal:
        if as_json:
            _print_json({"refused": True, "gate": refusal.change})
        else:
            photo_tables.print_regression(cast("RegressionResult", refusal.change))
        raise


def learn(
    model: Model,
    photos: Photos,
    labels: Labels = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    check: Check = None,
    check_labels: CheckLabels = None,
    max_drop: MaxDrop = MAX_DROP,
    relabel: Annotated[
        bool,
        Option("--relabel", help="A photo that was learned as another class takes its new label."),
    ] = False,
    method: Annotated[
        str | None, make_choice_option("methods", "The method of a new model.", "frozen")
    ] = None,
    add: Add = None,
    recipe: Recipe = None,
    backbone: Backbone = None,
    weights: Weights = None,
    memory: Memory = None,
    epochs: Epochs = None,
    seed: Annotated[
        int | None, Option(metavar="S", help="The random seed.", show_default="0")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Create a model from photos, or add classes and photos to an existing one."""
    from everlearn.cli import preflight

    settings = parse_overrides(
        overrides, seed=seed, backbone=backbone, weights=weights, memory=memory, epochs=epochs
    )
    check_max_drop(max_drop)
    preflight.check_model(model, precision, may_be_new=True)
    preflight.check_plan_options(method, add, recipe, settings)
    preflight.check_labelled_photos(
        model,
        classes,
        encoding,
        path_column,
        label_column,
        photos=photos,
        labels=labels,
        check=check,
        check_labels=check_labels,
    )
    with print_refusal(as_json), ProgressBars() as progress:
        update = everlearn.PhotoModel(model, device=device, precision=precision).learn(
            photos,
            labels=labels,
            classes=classes,
            encoding=encoding,
            path_column=path_column,
            label_column=label_column,
            check=check,
            check_labels=check_labels,
            max_drop=max_drop,
            relabel=relabel,
            method=method,
            addons=add,
            recipe=recipe,
            settings=settings,
            progress=progress,
        )
    if as_json:
        _print_json(update)
    else:
        photo_tables.print_update(update)


def _print_json(result: object) -> None:
    print(json.dumps(result, allow_nan=False))


def predict(
    model: Model,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Photos, or directories of them.")
    ],
    top: Annotated[
        int, Option(metavar="K", help="The number of ranked classes for each photo.")
    ] = 3,
    compute: Compute = None,
    max_disagreement: MaxDisagreement = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the predictions here.")] = None,
    report: Annotated[
        Path | None,
        Option(
            metavar="FILE.html",
            help="Write a page on which to label the unknown and low-confidence photos.",
        ),
    ] = None,
    min_confidence: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="The report includes photos below this confidence.",
            show_default="0.7",
        ),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Classify photos."""
    from everlearn.cli import preflight

    preflight.check_model(model, precision)
    preflight.check_unlabelled_photos(paths, csv)
    with ProgressBars() as progress:
        photo_model = everlearn.PhotoModel(model, device=device, precision=precision)
        results = photo_model.predict(
            paths,
            top=top,
            compute=compute,
            max_disagreement=max_disagreement,
            csv=csv,
            report=report,
            min_confidence=min_confidence,
            progress=progress,
        )
    print_skipped([(result["path"], result["error"]) for result in results if "error" in result])
    predictions = [result for result in results if "error" not in result]
    print_status(f"Predicted with version {predictions[0]['version']} of {model}.")
    if report:
        print_status(f"Wrote {report}. Open it in a browser to label the photos that it shows.")
    if as_json:
        _print_json(results)
    elif not csv:
        photo_tables.print_predictions(predictions)


def evaluate(
    model: Model,
    photos: Photos,
    labels: Labels = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    compute: Compute = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Write a page with the most confident errors."),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled photos that it was not trained on."""
    from everlearn.cli import preflight

    preflight.check_model(model, precision)
    preflight.check_output(report, ".html", [labels])
    preflight.check_labelled_photos(
        model, classes, encoding, path_column, label_column, photos=photos, labels=labels
    )
    with ProgressBars() as progress:
        scores = everlearn.PhotoModel(model, device=device, precision=precision).evaluate(
            photos,
            labels=labels,
            classes=classes,
            encoding=encoding,
            path_column=path_column,
            label_column=label_column,
            compute=compute,
            report=report,
            progress=progress,
        )
    print_skipped([(entry["path"], entry["reason"]) for entry in scores["skipped"]])
    if as_json:
        _print_json(scores)
    else:
        photo_tables.print_evaluation(scores)


def calibrate(
    model: Model,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Unlabelled photos, or directories of them.")
    ],
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Choose early-exit thresholds from photos like those that the model will classify."""
    from everlearn.cli import preflight

    preflight.check_model(model, precision)
    preflight.check_unlabelled_photos(paths)
    with ProgressBars() as progress:
        photo_model = everlearn.PhotoModel(model, device=device, precision=precision)
        result = photo_model.calibrate(paths, progress=progress)
    if as_json:
        _print_json(result)
    else:
        export_summary.print_calibration(result)


def export(
    model: Model,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    int8: Annotated[bool, Option("--int8", help="Quantize the backbone to 8 bits.")] = False,
    compute: Compute = None,
    max_disagreement: MaxDisagreement = None,
    calibration: Annotated[
        Path | None,
        Option(
            metavar="PHOTOS", help="Unlabelled photos for the 8-bit ranges and exit thresholds."
        ),
    ] = None,
    all_outputs: Annotated[
        bool, Option("--all-outputs", help="Also output novelty, exit, compute and version.")
    ] = False,
    check: Check = None,
    check_labels: CheckLabels = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    as_json: AsJson = False,
) -> None:
    """Write the model as one ONNX file, and verify it against torch."""
    from everlearn.cli import preflight

    preflight.check_model(model)
    preflight.check_output(file, ".onnx", [check_labels])
    preflight.check_labelled_photos(
        model, classes, encoding, path_column, label_column, check=check, check_labels=check_labels
    )
    if calibration:
        preflight.check_unlabelled_photos([calibration])
    with ProgressBars() as progress:
        exported = everlearn.PhotoModel(model, device="cpu").export(
            file,
            int8=int8,
            compute=compute,
            max_disagreement=max_disagreement,
            calibration=calibration,
            all_outputs=all_outputs,
            check=check,
            check_labels=check_labels,
            classes=classes,
            encoding=encoding,
            path_column=path_column,
            label_column=label_column,
            progress=progress,
        )
    if as_json:
        _print_json(exported)
    else:
        export_summary.print_export(exported)
