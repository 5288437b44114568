"""Reading the text of a label file or a class list."""

import codecs
from pathlib import Path
from typing import NamedTuple

from everlearn.data.listing.directories import normalize_unicode
from everlearn.errors import UserError

MAX_BYTES = 500 * 10**6
ENCODING_REMEDY = (
    "Save it as UTF-8, or give its encoding with --encoding, such as cp1252 (Western Windows), "
    "mac_roman, cp1250, cp1251, cp932 or gbk."
)
_INVISIBLE_CHARACTERS = str.maketrans("\xa0", " ", "\0\ufeff\u200b")


class TextFile(NamedTuple):
    text: str
    # The file is not Unicode and no encoding was given, so only its ASCII characters are certain.
    is_encoding_assumed: bool


def normalize_text(text: str) -> str:
    """Return `text` in NFC, without invisible characters and no-break spaces."""
    return normalize_unicode(text).translate(_INVISIBLE_CHARACTERS)


def read_text_file(path: Path, encoding: str | None) -> TextFile:
    """Return the normalized text of `path`.

    Args:
        path: The file to read.
        encoding: The name of a Python codec. None selects UTF-8, or Windows-1252 for a file that
            is not valid UTF-8. A byte-order mark takes precedence.
    """
    try:
        encodings = [codecs.lookup(encoding).name] if encoding else ["utf-8", "cp1252"]
    except LookupError:
        raise UserError(
            f"--encoding {encoding} is unknown. Give a Python codec, such as cp1252 or cp932."
        ) from None
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Give the path of a text file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Give it in parts.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its mode.") from None
    if not content:
        return TextFile("", False)

    from bs4 import UnicodeDammit  # slow to import, and most commands read no text file

    decoded = UnicodeDammit(content, user_encodings=encodings)
    is_certain = decoded.original_encoding in (encodings[0], decoded.detector.sniffed_encoding)
    is_certain = is_certain and not decoded.contains_replacement_characters
    if encoding and not is_certain:
        raise UserError(f"{path} is not valid in the encoding {encoding}. {ENCODING_REMEDY}")
    text = decoded.unicode_markup or ""
    if not is_certain:  # UnicodeDammit's own guess depends on which packages are installed
        text = content.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    text = text.strip("\0")
    if text.count("\0") > len(text) / 4:
        raise UserError(
            f"{path} is not UTF-8: it has many NUL bytes. Save it as UTF-8, or give "
            "--encoding utf-16-le or utf-16-be if it is UTF-16 without a byte-order mark."
        )
    return TextFile(normalize_text(text), not is_certain)
