"""The class name of each output of a user's classifier, from a file or a checkpoint's entries."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from everlearn.data.class_names import disambiguate_class_names
from everlearn.data.listing.label_columns import COLUMN_NAMES, normalize_column_name
from everlearn.data.listing.text_files import ENCODING_REMEDY, normalize_text, read_text_file
from everlearn.errors import UserError

_NAME_KEYS = ("class_to_idx", "idx_to_class", "id2label", "class_names", "classes", "label_names")
_HEADER_NAMES = {"name", "classes", "classnames"}.union(*COLUMN_NAMES["label"])
_DELIMITERS = "\t;,"
_INDEXED_LINE = re.compile(r"(\d+)[\s,;:]+(.+)")


def find_output_names(
    metadata: Iterable[Mapping[Any, Any]], output_count: int, source: Path
) -> list[str] | None:
    """Return the names under a usual key of `metadata`, the entries of `source`; or else None."""
    for entries in metadata:
        for key in _NAME_KEYS:
            if isinstance(entries.get(key), Mapping | list | tuple | np.ndarray):
                return parse_output_names(entries[key], output_count, f"{key} in {source}")
    return None


def read_output_names(path: Path, output_count: int, encoding: str | None) -> list[str]:
    """Return the names in a text, CSV or JSON file.

    Args:
        path: The file. It lists the names in order, or pairs each name with its index.
        output_count: The number of names that it must have.
        encoding: As for `read_text_file`.
    """
    content = read_text_file(path, encoding)
    if content.is_encoding_assumed:
        raise UserError(f"{path} is not UTF-8. {ENCODING_REMEDY}")
    suffix = path.suffix.lower()
    if suffix == ".json":
        try:
            document = json.loads(content.text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Correct it.") from None
        names = find_output_names([document] if type(document) is dict else [], output_count, path)
        return names or parse_output_names(document, output_count, str(path))
    if suffix in (".csv", ".tsv"):
        names = _parse_table(content.text, output_count, path)
        return parse_output_names(names, output_count, str(path))
    lines = [line.strip() for line in content.text.splitlines() if line.strip()]
    matches = [match for line in lines if (match := _INDEXED_LINE.fullmatch(line))]
    indexed_names = _sort_by_index([(match[1], match[2]) for match in matches])
    is_indexed = indexed_names is not None and len(matches) == len(lines)
    return parse_output_names(indexed_names if is_indexed else lines, output_count, str(path))


def parse_output_names(value: Any, output_count: int, source: str) -> list[str]:
    """Return `output_count` distinct names. A repeated name gets its index as a suffix.

    Args:
        value: A list of names, or a mapping from name to index or from index to name.
        output_count: The number of outputs.
        source: Where `value` is from, for error messages.
    """
    if isinstance(value, Mapping):
        by_value = _sort_by_index([(index, name) for name, index in value.items()])
        by_key = _sort_by_index(list(value.items()))
        # ImageFolder's `class_to_idx` has digits as keys if the directories are numbered.
        has_integer_keys = all(isinstance(key, int) for key in value)
        value = by_key if has_integer_keys else by_value or by_key
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not all(isinstance(x, str | int) for x in value):
        raise UserError(
            f"{source} does not give one name for each index from 0 to {output_count - 1}. "
            "Give `class_names` with one name on each line, in the order of the head's outputs."
        )
    names = [normalize_text(str(name)).strip() for name in value]
    if len(names) != output_count or not all(names):
        raise UserError(
            f"{source} has {sum(map(bool, names))} class names, and the head has {output_count} "
            "outputs. Give `class_names` with one name on each line, in the order of the outputs."
        )
    return disambiguate_class_names(names)


def _sort_by_index(pairs: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Return the names of (index, name) `pairs` in order; None unless they count from 0."""
    names = {str(index): name for index, name in pairs}
    indices = [str(index) for index in range(len(pairs))]
    return [names[index] for index in indices] if names.keys() == set(indices) else None


def _parse_table(text: str, output_count: int, path: Path) -> list[Any] | None:
    """Return the names in a table of one column or row, or with an index and a name column."""
    lines = text.splitlines(keepends=True)
    delimiter = max(_DELIMITERS, key=lambda character: sum(character in line for line in lines))
    try:
        table = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Correct it.") from None
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    if len(rows) == 1:
        return [cell for cell in rows[0] if cell]
    name_indices = []
    if len(rows) > output_count:
        header = map(normalize_column_name, rows[-output_count - 1])  # a title may precede it
        name_indices = [index for index, name in enumerate(header) if name in _HEADER_NAMES]
    if name_indices:
        rows = rows[-output_count:]
    columns = dict(enumerate(zip_longest(*rows, fillvalue="")))
    columns = {
        index: cells for index, cells in columns.items() if any(cells) or index in name_indices
    }
    if len(columns) <= 1:
        return [cell for cells in columns.values() for cell in cells]
    for index, cells in columns.items():
        candidates = [other for other in columns if other != index]
        if len(candidates) > 1:
            candidates = [other for other in candidates if other in name_indices]
        if len(candidates) == 1:
            names = _sort_by_index(list(zip(cells, columns[candidates[0]], strict=True)))
            if names is not None:
                return names
    return None
