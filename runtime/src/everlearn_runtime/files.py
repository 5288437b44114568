"""Finding the image files under a directory, and reporting the other files."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from everlearn_runtime.decoding.decode import IMAGE_SUFFIXES
from everlearn_runtime.errors import UserError
from everlearn_runtime.text import get_reason_category

PathLike = str | os.PathLike[str]

MAX_FILES = 2_000_000
_SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"}
_SYSTEM_FILE_NAMES |= {"$recycle.bin", "system volume information"}


class SkippedFile(NamedTuple):
    path: Path
    reason: str


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC. macOS stores é as e and a combining mark."""
    return unicodedata.normalize("NFC", text)


def resolve_existing_path(path: PathLike) -> Path:
    """Return `path` with `~` expanded, in the Unicode normalization form in which it exists."""
    spellings = [unicodedata.normalize(form, os.fspath(path)) for form in ("NFC", "NFD")]
    candidates = [Path(os.path.expanduser(name)) for name in (path, *spellings)]  # noqa: PTH111
    return next(filter(os.path.exists, candidates), candidates[0])


def find_image_files(root: Path) -> tuple[list[Path], list[SkippedFile]]:
    """Return the sorted images under `root`, and every other file but hidden and system ones."""
    if not root.is_dir():
        cause = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{root} {cause}. Give a directory of photos.")
    photos: list[Path] = []
    skipped: list[SkippedFile] = []
    for entry in _walk_directory(root, ()):
        if isinstance(entry, SkippedFile):
            skipped.append(entry)
        else:
            photos.append(entry)
        if len(photos) + len(skipped) > MAX_FILES:
            raise UserError(f"{root} is over the limit of {MAX_FILES:,} files. Give it in parts.")
    return photos, skipped


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path | SkippedFile]:
    resolved = directory.resolve()
    if resolved in ancestors:
        yield SkippedFile(directory, "it links back to a directory that holds it")
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: normalize_unicode(entry.name))
    except OSError as error:
        yield SkippedFile(directory, f"the directory cannot be read ({error.strerror})")
        return
    entries = [entry for entry in entries if not _is_ignored(entry.name)]
    if ancestors and not entries:
        yield SkippedFile(directory, "the directory is empty")
    for path in (directory / entry.name for entry in entries):
        if path.is_dir():
            yield from _walk_directory(path, (*ancestors, resolved))
        elif path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            yield path
        else:
            yield SkippedFile(path, "it is not a photo" if path.exists() else "its link is broken")


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def list_children(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden and system files."""
    try:
        return sorted(path for path in directory.iterdir() if not _is_ignored(path.name))
    except OSError as error:
        raise UserError(f"{directory} cannot be read ({error.strerror}). Check the path.") from None


def summarize_skipped(skipped: Iterable[SkippedFile]) -> str:
    """Describe the three most common reasons in `skipped`, each with a count and an example."""
    categories = {file: get_reason_category(file.reason) for file in skipped}
    examples = {category: file for file, category in reversed(categories.items())}
    return "; ".join(
        f"{count} like {examples[category].path}: {examples[category].reason}"
        for category, count in Counter(categories.values()).most_common(3)
    )


def make_unreadable_error(skipped: Iterable[SkippedFile]) -> UserError:
    """Return the error for an input whose files are all `skipped`."""
    return UserError(f"No photo can be read: {summarize_skipped(skipped)}. Give readable photos.")


def warn_skipped(skipped: Collection[SkippedFile], noun: str = "files") -> None:
    """Warn about any `skipped` files, which the message calls `noun`."""
    if skipped:
        warnings.warn(
            f"{len(skipped)} {noun} are left out: {summarize_skipped(skipped)}.", stacklevel=1
        )
