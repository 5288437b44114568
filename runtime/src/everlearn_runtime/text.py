"""Escaping users' names and paths for display, and grouping reasons for skipping files."""

import re

# Control characters can drive a terminal, and bidirectional marks reorder a line. Surrogates
# represent undecodable bytes in a file name, and cannot be encoded.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(value: object) -> str:
    """Return `value` as text, with each unsafe character written as a Python escape sequence."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def get_reason_category(reason: str) -> str:
    """Return a reason for skipping a file, without the details after its colon or parenthesis."""
    return re.split(r": | \(", reason)[0]
