"""The labelled photos that a directory or a label file lists."""

from dataclasses import dataclass, field
from pathlib import Path

from everlearn.data.listing.splits import Split
from everlearn.errors import UserError
from everlearn_runtime.files import SkippedFile as SkippedFile
from everlearn_runtime.files import find_image_files as find_image_files
from everlearn_runtime.files import list_children as list_children
from everlearn_runtime.files import normalize_unicode as normalize_unicode
from everlearn_runtime.files import resolve_existing_path as resolve_existing_path


class MissingLabelsError(UserError):
    """A directory or a label file has no labels at all, like a competition's test set."""


@dataclass
class Listing:
    """The paths and class names of photos, none of which has been opened."""

    photos: list[tuple[Path, str]] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    splits: dict[Path, Split] = field(default_factory=dict)  # from a label file's split column
