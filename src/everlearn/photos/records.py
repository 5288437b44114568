"""The record of each learned photo: its hash, source name, label and version."""

import re
from pathlib import Path

from everlearn.core import State
from everlearn.data.images import digest_to_integer
from everlearn.data.listing.directories import Listing, resolve_existing_path
from everlearn.errors import UserError
from everlearn.photos.results import LearnedPhoto
from everlearn.storage import PathLike


def format_hash(content_hash: int) -> str:
    """Return the int64 `content_hash` as the hexadecimal digits that `sha256sum` starts with."""
    return content_hash.to_bytes(8, signed=True).hex()


def parse_hash(text: str) -> int:
    """Return the content hash of `text`: a result of `format_hash`, or a whole SHA-256."""
    if not re.fullmatch(r"[0-9a-fA-F]{16}([0-9a-fA-F]{48})?", text):
        raise UserError(
            f"{text!r} is not the hash of a photo. Give the 16 hexadecimal digits that "
            "everlearn photos shows, or the file's whole SHA-256."
        )
    return digest_to_integer(bytes.fromhex(text))


def get_source_names(listing: Listing, directory: PathLike) -> dict[Path, str]:
    """Return each photo's path relative to `directory`; its file name if it is elsewhere."""
    root = resolve_existing_path(directory)
    return {
        path: path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
        for path, _ in listing.photos
    }


def list_learned_photos(state: State) -> list[LearnedPhoto]:
    """Return the record of each file that `state` has learned, oldest first."""
    seen = state.seen
    output_names = state.label_map.output_names
    rows = zip(seen.file_hashes.tolist(), seen.source_names, seen.versions.tolist(), strict=True)
    return [
        LearnedPhoto(
            hash=format_hash(content_hash),
            source=source_name or None,
            label=output_names[output],
            version=version or None,
        )
        for (content_hash, output), source_name, version in rows
        if output_names[output]  # an earlier release kept the hashes of retired classes
    ]
