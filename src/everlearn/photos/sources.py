"""The directories that one command reads, and which options apply to each."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from everlearn.data.listing.directories import Listing, find_image_files, resolve_existing_path
from everlearn.data.listing.label_file import LabelFileOptions
from everlearn.data.listing.photos import list_photos
from everlearn.errors import UserError
from everlearn.storage import PathLike


@dataclass(frozen=True)
class PhotoSource:
    """A directory of photos, and the label file that was given for it."""

    directory: PathLike
    labels: PathLike | None


def make_check_source(check: PathLike | None, check_labels: PathLike | None) -> list[PhotoSource]:
    """Return the source that `check` and `check_labels` name, as a list of one or none."""
    if check is not None:
        return [PhotoSource(check, check_labels)]
    if check_labels is not None:
        raise UserError("`check_labels` has no effect without photos. Give `check` with it.")
    return []


def list_sources(
    sources: Collection[PhotoSource],
    classes: str | None,
    label_options: LabelFileOptions,
    known_classes: Collection[str],
) -> list[Listing]:
    """List the photos of each of one command's `sources`.

    Args:
        sources: The directories that the command reads.
        classes: The class level, for each source without a label file.
        label_options: For each source with a label file.
        known_classes: The model's classes.
    """
    if not sources and (classes or label_options != LabelFileOptions()):
        raise UserError(
            "`classes`, `encoding`, `path_column` and `label_column` describe the `check` "
            "photos, and none are given. Give `check`, or omit the option."
        )
    # An option that suits no source goes to the first, so that `list_photos` refuses it or
    # applies it to a label file that it finds.
    with_file = [source for source in sources if source.labels is not None]
    without_file = [source for source in sources if source.labels is None]
    return [
        list_photos(
            source.directory,
            source.labels,
            classes if source in (without_file or with_file) else None,
            known_classes,
            label_options=label_options if source in (with_file or without_file[:1]) else None,
        )
        for source in sources
    ]


def list_check_photos(
    check: PathLike | None,
    check_labels: PathLike | None,
    classes: str | None,
    label_options: LabelFileOptions,
    known_classes: Sequence[str],
) -> Listing | None:
    """Return the listing of the directory `check`, or None if it is not given."""
    sources = make_check_source(check, check_labels)
    listings = list_sources(sources, classes, label_options, known_classes)
    return listings[0] if listings else None


def list_files_to_forget(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return each file in `inputs`, and the photos under each directory in it."""
    paths = []
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        path = resolve_existing_path(given)
        if not path.exists():
            raise UserError(
                f"{path} does not exist, so nothing is forgotten. Correct the path, or give the "
                "hash that everlearn photos shows for the photo."
            )
        paths += find_image_files(path)[0] if path.is_dir() else [path]
    return paths
