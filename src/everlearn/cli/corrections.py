"""The commands that list, audit and forget a model's photos."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import everlearn
from everlearn.cli.display import print_result, print_skipped, print_table
from everlearn.cli.options import AsJson, Device, Model, Precision
from everlearn.cli.photo_tables import print_regression, print_retired, print_suspects
from everlearn.cli.photos import (
    Check,
    CheckLabels,
    Classes,
    Encoding,
    LabelColumn,
    MaxDrop,
    PathColumn,
    print_refusal,
)
from everlearn.cli.progress_bars import ProgressBars
from everlearn.config.settings import MAX_DROP, check_max_drop
from everlearn.photos.correction_results import ForgetResult
from everlearn.text import format_count


def list_photos(model: Model, as_json: AsJson = False) -> None:
    """List the hash, version, label and source name of each photo that a model has learned."""
    from everlearn.cli import preflight

    preflight.check_model(model)
    records = everlearn.PhotoModel(model, device="cpu").list_photos()
    if as_json:
        print(json.dumps(records))
        return
    rows = [
        [record["hash"], record["version"] or "", record["label"], record["source"] or ""]
        for record in records
    ]
    print_table(["hash", "version", "label", "source"], rows, numbers=[1])


def audit(
    model: Model,
    top: Annotated[
        int | None,
        Option(
            metavar="K",
            help="The number of photos to list.",
            show_default="those that look like another class",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the learned photos that are probably mislabelled, worst first."""
    from everlearn.cli import preflight

    preflight.check_model(model)
    result = everlearn.PhotoModel(model, device="cpu").audit(top=top)
    if as_json:
        print(json.dumps(result))
        return
    print_suspects(result["suspects"])
    print_result(
        f"Listed {len(result['suspects'])} of {format_count(result['images'], 'audited photo')} "
        f"of version {result['version']}. Correct a photo with learn --relabel, or with forget."
    )
    if result["unscored"]:
        print_result(
            f"{format_count(result['unscored'], 'photo')} could not be audited: alone in a class, "
            "or learned by an earlier release that did not keep the feature vector."
        )


def forget(
    model: Model,
    photos: Annotated[
        list[Path] | None, Argument(metavar="PHOTO", help="Photos, or directories of them.")
    ] = None,
    hashes: Annotated[
        list[str] | None,
        Option("--hash", metavar="HEX", help="A photo's hash, in place of its file. Repeatable."),
    ] = None,
    check: Check = None,
    check_labels: CheckLabels = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    max_drop: MaxDrop = MAX_DROP,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Remove learned photos from a model, as a new version."""
    from everlearn.cli import preflight

    check_max_drop(max_drop)
    preflight.check_model(model, precision)
    preflight.check_photos_to_forget(photos or ())
    preflight.check_labelled_photos(
        model, classes, encoding, path_column, label_column, check=check, check_labels=check_labels
    )
    with print_refusal(as_json), ProgressBars() as progress:
        result = everlearn.PhotoModel(model, device=device, precision=precision).forget(
            photos or (),
            hashes=hashes or (),
            check=check,
            check_labels=check_labels,
            classes=classes,
            encoding=encoding,
            path_column=path_column,
            label_column=label_column,
            max_drop=max_drop,
            progress=progress,
        )
    print_skipped([(entry["path"], entry["reason"]) for entry in result["skipped"]])
    if as_json:
        print(json.dumps(result))
    else:
        _print_forgotten(result)


def _print_forgotten(result: ForgetResult) -> None:
    if result["gate"]:
        print_regression(result["gate"])
    print_retired(result["retired"])
    summary = (
        f"Version {result['version']} forgot {format_count(len(result['forgotten']), 'photo')}"
    )
    if not result["gate"]:
        print_result(
            f"Nothing is left to forget, so the model stays at version {result['version']}."
        )
    elif result["exact"]:
        print_result(f"{summary}, and equals a model that never learned them.")
    else:
        image_count = format_count(result["erased_images"], "stored image")
        print_result(f"{summary} and dropped {image_count}, but its weights learned from them.")
    if result["held_by"]:
        print_result(
            f"These versions still hold them: {', '.join(map(str, result['held_by']))}. "
            "everlearn prune --keep 1 deletes every version but the current one."
        )
