"""Terminal output. Control characters in users' text are escaped."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich.cells import cell_len

from everlearn.text import escape_control_characters, format_count, get_reason_category

_MAX_FILES_PER_CATEGORY = 20
# A library message names a parameter as `name` or `name=value`. These have an option of that name.
_PARAMETER_PATTERN = re.compile(
    r"`(base|budget|check|check_labels|class_list|class_order|classes|data|encoding|inc|int8|keep"
    r"|label_column|max_drop|memory|memory_per_class|order_seed|out|overwrite|path_column|seed"
    r"|compute|host|max_megapixels|max_requests|max_upload_mb|port"
    r"|class_names|min_confidence|report|task_sizes|tasks|to|top)(?:=([^`\s]+))?`"
)


def _format_option(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    option = "--" + name.replace("_", "-")
    return f"{option} {value}" if value else option


def print_status(message: object) -> None:
    """Print `message` to stderr, with the parameters that it names written as options."""
    _print_to_stderr(_PARAMETER_PATTERN.sub(_format_option, str(message)))


def _print_to_stderr(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def print_result(message: object) -> None:
    """Print `message` to stdout."""
    print(escape_control_characters(message))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[int] | None = None
) -> None:
    """Print a table to stdout, without wrapping any row.

    Args:
        headers: The column names.
        rows: The cells. A row may be shorter than `headers`.
        numbers: The indices of the right-aligned columns. By default, all but the first.
    """
    lines = [[escape_control_characters(cell) for cell in row] for row in (headers, *rows)]
    widths = [
        max(cell_len(line[index]) for line in lines if index < len(line))
        for index in range(len(headers))
    ]
    if numbers is None:
        numbers = range(1, len(headers))
    for line in lines:
        cells = []
        for index, cell in enumerate(line):
            padding = " " * (widths[index] - cell_len(cell))
            cells.append(padding + cell if index in numbers else cell + padding)
        print("  ".join(cells).rstrip())


def format_number(value: float | None, format_spec: str = ".1f") -> str:
    """Format `value` with `format_spec`, or return "n/a" for None."""
    return "n/a" if value is None else format(value, format_spec)


def print_skipped(skipped: Sequence[Sequence[Any]]) -> None:
    """Print the (path, reason) pairs in `skipped`, up to a limit for each category of reason."""
    if skipped:
        _print_to_stderr(f"Skipped {format_count(len(skipped), 'file')}:")
    counts: Counter[str] = Counter()
    for path, reason in skipped:
        category = get_reason_category(reason)
        counts[category] += 1
        if counts[category] <= _MAX_FILES_PER_CATEGORY:
            _print_to_stderr(f"  {path}: {reason}")
    for category, count in counts.items():
        if count > _MAX_FILES_PER_CATEGORY:
            hidden_count = count - _MAX_FILES_PER_CATEGORY
            _print_to_stderr(f"  and {hidden_count} more ({category}); --json lists them all")
