"""The commands that inspect a model, or change it without photos."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Argument, Option

import everlearn
from everlearn.cli.display import format_number, print_result, print_table
from everlearn.cli.options import AsJson, Model
from everlearn.storage import ModelStore
from everlearn.storage.checkpoint_file import describe_checkpoint, is_resumable
from everlearn.storage.history import ModelInfo, VersionInfo
from everlearn.text import format_count

classes = typer.Typer(
    help="Rename, merge or retire classes, as a new version.", no_args_is_help=True
)
ClassNames = Annotated[list[str], Argument(metavar="NAME...", help="Class names.")]


def info(model: Model, as_json: AsJson = False) -> None:
    """Show a model's classes, size and versions, and verify every version's files."""
    summary = everlearn.info(model)
    if as_json:
        print(json.dumps(summary))
        return
    settings = summary["settings"]
    if settings:
        stored_images = format_count(summary["stored_images"] or 0, "stored image")
        print_result(
            f"Version {summary['version']}: {'+'.join([settings['method'], *settings['addons']])} "
            f"on {settings['backbone']}, {stored_images}, "
            f"{'' if summary['calibrated'] else 'not '}calibrated, "
            f"{_format_megabytes(summary['bytes'])} MB in all."
        )
        print_result(
            f"{format_count(len(summary['classes']), 'class')}: {', '.join(summary['classes'])}"
        )
    rows = [_format_version(version, summary["version"]) for version in summary["versions"]]
    print_table(["version", "from", "classes", "MB", "photos/s", "saved", "change"], rows, range(5))
    _print_problems(summary)


def _format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:.1f}"


def _format_version(version: VersionInfo, current: int | None) -> list[object]:
    """Return a row of the table of versions."""
    number = f"* {version['version']}" if version["version"] == current else version["version"]
    if version["bytes"] is None:
        return [number, "", "", "", "", "", "(damaged)"]
    return [
        number,
        version["parent"] or "",
        version["classes"],
        _format_megabytes(version["bytes"]),
        format_number(version["photos_per_second"], ".0f"),
        version["saved"],
        f"(damaged) {version['change']}" if version["damage"] else version["change"],
    ]


def _print_problems(summary: ModelInfo) -> None:
    """Print the damage, and the files that belong to no version."""
    if summary["damage"]:
        print_result(f"The model is damaged: {summary['damage']}")
    for version in summary["versions"]:
        if version["damage"] and version["version"] != summary["version"]:
            print_result(f"Version {version['version']} is damaged: {version['damage']}")
    checkpoint = summary["checkpoint"]
    if checkpoint:
        remedy = "prune deletes it"
        if is_resumable(checkpoint, summary["version"]):
            remedy = "Repeat that update to resume it"
        size = _format_megabytes(checkpoint["bytes"])
        print_result(
            f"{checkpoint['file']} ({size} MB) is {describe_checkpoint(checkpoint)}. {remedy}."
        )
    for name in summary["unreferenced_files"]:
        print_result(f"{name} belongs to no version. prune deletes it.")


def rollback(
    model: Model,
    to: Annotated[
        int | None,
        Option(
            metavar="VERSION",
            help="The version to make current.",
            show_default="the nearest intact ancestor",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Return to an earlier, intact version. Later ones are kept, and --to returns to them."""
    version = everlearn.rollback(model, to)
    if as_json:
        print(json.dumps({"version": version}))
    else:
        print_result(f"The model is at version {version}.")


def prune(
    model: Model,
    keep: Annotated[int, Option(metavar="N", help="Versions to keep, the current one included.")],
    as_json: AsJson = False,
) -> None:
    """Verify the versions to keep, then permanently delete the others."""
    deleted = everlearn.prune(model, keep)
    if as_json:
        print(json.dumps({"deleted": deleted, "kept": ModelStore(model).list_versions()}))
    else:
        print_result(f"Deleted {format_count(len(deleted), 'version')}.")


@classes.command()
def rename(
    model: Model,
    old: Annotated[str, Argument(help="The current name.")],
    new: Annotated[str, Argument(help="The new name.")],
    as_json: AsJson = False,
) -> None:
    """Rename a class."""
    _print_change(everlearn.rename_class(model, old, new), as_json)


@classes.command()
def merge(
    model: Model,
    names: ClassNames,
    into: Annotated[str, Option(metavar="NEW", help="A new name, or a known class.")],
    as_json: AsJson = False,
) -> None:
    """Predict one name for several classes."""
    _print_change(everlearn.merge_classes(model, names, into), as_json)


@classes.command()
def retire(model: Model, names: ClassNames, as_json: AsJson = False) -> None:
    """Remove classes from the model."""
    _print_change(everlearn.retire_classes(model, names), as_json)


def _print_change(change: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(change))
    else:
        print_result(
            f"Version {change['version']} has {format_count(len(change['classes']), 'class')}."
        )
