"""Label files with a row for each image: CSV as a spreadsheet saves it, and `path label` lists."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from everlearn.data.listing.directories import MissingLabelsError
from everlearn.data.listing.label_columns import (
    COLUMN_NAMES,
    ColumnKind,
    LabelFileOptions,
    LabelRecord,
    find_column,
    make_missing_column_error,
    normalize_column_name,
)
from everlearn.data.listing.path_index import PathIndex
from everlearn.data.listing.splits import parse_split_name
from everlearn.data.listing.text_files import read_text_file
from everlearn.errors import UserError
from everlearn_runtime.decoding.decode import IMAGE_SUFFIXES

_SEPARATORS = ",;\t| "
_MAX_HEADER_ROW = 1000
_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
_IMAGE_IN_LATER_LINE = re.compile(rf"\n.*{_SUFFIX}\b", re.IGNORECASE)
_END_OF_PATH = re.compile(rf"(?<=\S){_SUFFIX}(?= |$)", re.IGNORECASE)
_ONE_HOT_VALUES = {"": False, "0": False, "0.0": False, "1": True, "1.0": True}
_CAPTION_COLUMNS = {"text", "caption", "prompt", "description", "note", "notes", "comment"}
# The line number, from 0, is the class number. CVAT and Datumaro write them.
_CLASS_NAME_FILES = ("synsets.txt", "classes.txt", "labels.txt")


class _Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


class _Table(NamedTuple):
    columns: list[str]  # "1", "2" and so on in a file without a header
    rows: list[_Row]
    has_header: bool
    separator: str


def parse_table(
    text: str, label_file: Path, options: LabelFileOptions, index: PathIndex
) -> list[LabelRecord]:
    """Return a record for each row of `text`, the content of `label_file`.

    `index` identifies the first data row and the path column where the header does not.
    """
    table = _read_table(text, label_file, options, index)
    if not table.rows:
        raise UserError(f"{label_file} has no rows under its header. Add one for each photo.")
    path_column = find_column(label_file, table.columns, "path", options.path_column)
    if path_column is None:
        matches = (_find_image_cell(row, index) for row in table.rows[:_MAX_HEADER_ROW])
        path_column = next((column for column in matches if column is not None), None)
    if path_column is None:
        raise make_missing_column_error(label_file, table.columns, "path")
    split_column = find_column(label_file, table.columns, "split")
    if not table.has_header and path_column == 1 and len(table.columns) > 2:
        split_column = 0  # Vertex AI's ML_USE
    labels = _read_labels(table, label_file, options, path_column, split_column)

    records = []
    for row, row_labels in zip(table.rows, labels, strict=True):
        reference = row.cells[path_column]
        has_open_quote = any(_IMAGE_IN_LATER_LINE.search(cell) for cell in row.cells)
        if has_open_quote or any("\n" in cell for cell in (reference, *row_labels)):
            raise UserError(
                f"In {label_file}, row {row.number} has a line break in a cell. Remove it, "
                "or close the quote before it."
            )
        split = "" if split_column is None else row.cells[split_column]
        records.append(LabelRecord(f"row {row.number}", reference, row_labels, split))
    return records


def _iterate_rows(text: str, separator: str, label_file: Path) -> Iterator[_Row]:
    """Yield the rows of `text` that are not blank."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = map(_split_list_line, lines) if separator == " " else reader
    try:
        for number, cells in enumerate(rows, 1):
            cells = [_unescape_cell(cell.strip()) for cell in cells]
            if any(cells):
                yield _Row(number, cells)
    except csv.Error as error:
        raise UserError(
            f"{label_file} cannot be read near line {reader.line_num} ({error}). "
            "Close any open quote, or save it again as CSV."
        ) from None


def _split_list_line(line: str) -> list[str]:
    """Split `path label` after the path's extension, since both may contain spaces."""
    line = line.strip()
    match = _END_OF_PATH.search(line)
    return [line[: match.end()], line[match.end() :]] if match else line.split(maxsplit=1)


def _unescape_cell(cell: str) -> str:
    """Remove the marks that keep a cell text in a spreadsheet: ="007" and '=x."""
    return re.sub(r"""^="(.*)"$|^'([=+@-].*)$""", lambda match: match[1] or match[2] or "", cell)


def _find_image_cell(row: _Row, index: PathIndex) -> int | None:
    """Return the index of a cell that refers to an image, preferring one that is no number."""
    columns = [column for column, cell in enumerate(row.cells) if cell and index.find_images(cell)]
    return min(columns, key=lambda column: row.cells[column].isdigit(), default=None)


def _has_column(row: _Row, kind: ColumnKind, requested: str | None) -> bool:
    names = set().union(*COLUMN_NAMES[kind])
    if requested is not None:
        names = {normalize_column_name(requested)}
    return any(normalize_column_name(cell) in names for cell in row.cells)


def _has_file_name(row: _Row) -> bool:
    return any(cell.lower().endswith(tuple(IMAGE_SUFFIXES)) for cell in row.cells)


def _find_header(
    text: str, label_file: Path, options: LabelFileOptions, index: PathIndex
) -> tuple[str, _Row | None]:
    """Return the separator and the header row, which is None if the file has no header."""
    leading_rows: dict[str, list[_Row]] = {}
    for separator in _SEPARATORS:
        leading_rows[separator] = []
        for row in islice(_iterate_rows(text, separator, label_file), _MAX_HEADER_ROW):
            has_path = _has_column(row, "path", options.path_column) and not _has_file_name(row)
            if has_path and _has_column(row, "label", options.label_column):
                return separator, row
            if len(row.cells) > 1:
                leading_rows[separator].append(row)
    if label_file.suffix.lower() == ".csv":
        del leading_rows[" "]

    # With other column names, the header is above the first row that refers to an image.
    for separator, rows in leading_rows.items():
        for position, row in enumerate(rows):
            if _find_image_cell(row, index) is not None:
                return separator, _choose_header(rows[:position], options)
    for separator, rows in leading_rows.items():
        for row in rows:
            if _has_column(row, "path", options.path_column):
                return separator, row
    raise MissingLabelsError(
        f"{label_file} has no header that names a path and a label column, and no row with one "
        "of the photos and its label. Make its first row path,label, and save it as CSV."
    )


def _choose_header(rows: Sequence[_Row], options: LabelFileOptions) -> _Row | None:
    """Return the header among `rows`, which may include titles and rows of missing images."""
    rows = [row for row in rows if sum(map(bool, row.cells)) > 1 and not _has_file_name(row)]
    rows = [row for row in rows if _has_column(row, "path", options.path_column)] or rows
    return rows[-1] if rows else None


def _read_table(text: str, label_file: Path, options: LabelFileOptions, index: PathIndex) -> _Table:
    separator, header = _find_header(text, label_file, options, index)
    rows = list(_iterate_rows(text, separator, label_file))
    if header is None:
        columns = [str(number + 1) for number in range(max(map(_count_cells, rows)))]
    else:
        columns = header.cells[: _count_cells(header)]
        # Concatenated exports repeat the header.
        rows = [row for row in rows if row.number > header.number and row.cells != header.cells]
    for row in rows:
        if _count_cells(row) > len(columns):
            raise UserError(
                f"In {label_file}, row {row.number} has more cells than the header. Put quotes "
                "around a path or label that holds the separator."
            )
        row.cells.extend([""] * (len(columns) - len(row.cells)))
    return _Table(columns, rows, header is not None, separator)


def _count_cells(row: _Row) -> int:
    """Return the number of cells in `row`, without the empty ones at its end."""
    return max(column for column, cell in enumerate(row.cells) if cell) + 1


def _read_labels(
    table: _Table,
    label_file: Path,
    options: LabelFileOptions,
    path_column: int,
    split_column: int | None,
) -> list[list[str]]:
    """Return the labels of each row of `table`."""
    other_columns = [
        column
        for column, name in enumerate(table.columns)
        if name and column not in (path_column, split_column)
    ]
    if options.label_column is None and not table.has_header:
        return _read_positional_labels(table, label_file, options, other_columns)
    if options.label_column is None and _is_one_hot(table, label_file, other_columns):
        return [_decode_one_hot(table, row, other_columns, label_file) for row in table.rows]

    label_column = find_column(label_file, table.columns, "label", options.label_column)
    if label_column is None and len(other_columns) == 1:
        is_id = normalize_column_name(table.columns[path_column]).endswith("id")
        if is_id and _is_categorical(table, other_columns[0]):  # Kaggle's `id,has_cactus`
            label_column = other_columns[0]
    if label_column is None:
        raise make_missing_column_error(label_file, table.columns, "label")
    if label_column == path_column:
        raise UserError(
            f"In {label_file}, {table.columns[path_column]!r} is both the path and the label "
            "column. Choose two columns with --path-column and --label-column."
        )
    cells = [row.cells[label_column] for row in table.rows]
    if "annotation_id" in table.columns:
        return [_parse_label_studio_cell(cell) for cell in cells]
    return [[cell] for cell in cells]


def _is_one_hot(table: _Table, label_file: Path, columns: Sequence[int]) -> bool:
    """Return whether `columns` are a 0/1 indicator for each class."""
    if len(columns) < 2:
        return False
    one_hot_count = 0
    for row in table.rows:
        values = [_ONE_HOT_VALUES.get(row.cells[column]) for column in columns]
        one_hot_count += None not in values and any(values)
    if one_hot_count < len(table.rows) / 2:
        return False
    # `path,label,is_valid` is not one-hot, but a Roboflow class may have the name `label`.
    has_label_column = _has_column(_Row(0, table.columns), "label", None)
    return not has_label_column or label_file.name == "_classes.csv"


def _decode_one_hot(
    table: _Table, row: _Row, columns: Sequence[int], label_file: Path
) -> list[str]:
    for column in columns:
        if row.cells[column] not in _ONE_HOT_VALUES:
            raise UserError(
                f"In {label_file}, row {row.number} has {row.cells[column]!r} in the one-hot "
                f"column {table.columns[column]!r}. Write 0 or 1."
            )
    names = [table.columns[column] for column in columns if _ONE_HOT_VALUES[row.cells[column]]]
    return [name for name in names if name != "Unlabeled"]  # Roboflow's column for no label


def _is_categorical(table: _Table, column: int) -> bool:
    """Return whether `column` can hold classes, rather than captions or measurements."""
    values = {row.cells[column] for row in table.rows}
    is_caption = normalize_column_name(table.columns[column]) in _CAPTION_COLUMNS
    return (
        not is_caption and len(values) < len(table.rows) and not all(map(parse_split_name, values))
    )


def _parse_label_studio_cell(cell: str) -> list[str]:
    """Return the choices in `cell`, which is empty, one choice, or JSON for several."""
    with suppress(ValueError, KeyError, TypeError):
        return [str(choice) for choice in json.loads(cell)["choices"]]
    return [cell] if cell else []


def _read_positional_labels(
    table: _Table, label_file: Path, options: LabelFileOptions, columns: Sequence[int]
) -> list[list[str]]:
    """Return the labels in a file without a header, with class numbers replaced by names."""
    labels = [[row.cells[column] for column in columns if row.cells[column]] for row in table.rows]
    words = [" ".join(row_labels).split() for row_labels in labels]
    if table.separator != " " or not all(word.isdecimal() for row in words for word in row):
        return labels
    name_files = [label_file.with_name(name) for name in _CLASS_NAME_FILES]
    name_files = [path for path in name_files if path.is_file() and path != label_file]
    if not name_files:
        return words
    content = read_text_file(name_files[0], options.encoding)
    if content.is_encoding_assumed:
        raise UserError(f"{name_files[0]} is not UTF-8. Save it as UTF-8, or give --encoding.")
    names = {str(number): line.strip() for number, line in enumerate(content.text.splitlines())}
    for row, numbers in zip(table.rows, words, strict=True):
        if not names.keys() >= set(numbers):
            raise UserError(
                f"In {label_file}, row {row.number} has a class number that is not in "
                f"{name_files[0]}, whose lines are classes 0 to {len(names) - 1}. Correct either."
            )
    return [[names[number] for number in numbers] for numbers in words]
