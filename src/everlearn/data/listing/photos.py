"""Listing the labelled photos of a directory, and checking their class names."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection

from everlearn.data.listing.directories import Listing, resolve_existing_path
from everlearn.data.listing.label_file import (
    LabelFileOptions,
    find_label_files,
    list_directory,
    list_labelled,
    make_unused_options_error,
)
from everlearn.errors import UserError
from everlearn.storage import PathLike

MAX_CLASSES = 20_000


def list_photos(
    directory: PathLike,
    labels: PathLike | None = None,
    nesting: str | None = None,
    known: Collection[str] = (),
    *,
    label_options: LabelFileOptions | None = None,
) -> Listing:
    """Return the labelled images in `directory`, without opening any.

    Args:
        directory: The directory that holds the images.
        labels: A label file. None selects the class directories, or else a label file in
            `directory` that has a conventional name.
        nesting: "top" or "leaf": the level of the class directories. None infers it.
        known: The model's class names.
        label_options: How to read the label file.
    """
    if labels is not None and nesting:
        raise UserError("Both --labels and --classes would name the classes. Give one of them.")
    root = resolve_existing_path(directory)
    options = label_options or LabelFileOptions()
    if labels is None:
        label_files = [] if nesting else find_label_files(root)
        if options != LabelFileOptions() and not label_files:
            raise make_unused_options_error(root)
        listing = list_directory(root, label_files, nesting, known, options)
    else:
        listing = list_labelled(root, resolve_existing_path(labels), options, known)
    check_class_names(listing, directory, known)
    return listing


def check_class_names(listing: Listing, source: PathLike, known: Collection[str] = ()) -> None:
    """Enforce `MAX_CLASSES` on `listing` and `known`, and warn about nearly equal names."""
    names = {name for _, name in listing.photos}
    class_count = len(names | {*known})
    if class_count > MAX_CLASSES:
        raise UserError(
            f"{source} brings the classes to {class_count:,}, over the limit of {MAX_CLASSES:,}. "
            "Check which directory or column names the class, or use several models."
        )
    _warn_of_similar_names(names, known)


def _warn_of_similar_names(names: Collection[str], known: Collection[str]) -> None:
    spellings = defaultdict(list)
    for name in sorted({*names, *known}):
        spellings[re.sub(r"[\s_-]", "", name.casefold())].append(name)
    for variants in spellings.values():
        if len(variants) > 1 and any(name in names for name in variants):
            warnings.warn(
                f"{' and '.join(map(repr, variants))} differ only in case or spacing, and count as "
                "different classes. If they are one, rename one, or run everlearn classes merge.",
                stacklevel=1,
            )
