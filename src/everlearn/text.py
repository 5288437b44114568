"""Formatting counts, and escaping users' names and paths for display."""

from everlearn_runtime.text import escape_control_characters as escape_control_characters
from everlearn_runtime.text import get_reason_category as get_reason_category


def escape_spreadsheet_text(value: object) -> str:
    """Return `value` as text, after an apostrophe if a spreadsheet would read it as a formula."""
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is made plural unless `count` is 1."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{suffix}"
