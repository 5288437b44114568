"""Whether a benchmark's data exists, before anything loads it. Nothing here imports torch."""

import os
from pathlib import Path

from everlearn.data.listing.directories import resolve_existing_path
from everlearn.errors import UserError
from everlearn.registry import REGISTRY
from everlearn.storage import PathLike


def resolve_data_path(source: PathLike) -> Path:
    """Return the existing path that `source` denotes, or raise UserError."""
    path = resolve_existing_path(source)
    if not path.exists():
        raise UserError(
            f"The data {str(source)!r} does not exist. "
            "Give digits, cifar100, tiny-imagenet or a directory's path."
        )
    return path


def check_data_source(source: object) -> None:
    """Raise UserError if `source` is a missing path, and not the name of a data set."""
    if isinstance(source, str | os.PathLike) and source not in REGISTRY["data"]:
        resolve_data_path(source)


def get_data_name(data: object) -> str | None:
    """Return the name or the file name of `data`, or None if it is not a path."""
    if not isinstance(data, str | os.PathLike):
        return None
    return Path(os.path.abspath(data)).name  # noqa: PTH100
