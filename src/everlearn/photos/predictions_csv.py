"""The CSV file of `predict`, and how to tell it from a copy that a user has edited."""

import csv
import io
import json
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from everlearn.photos.results import PhotoPrediction, PredictionFailure
from everlearn.storage.output_files import read_header
from everlearn.text import escape_spreadsheet_text

_HEADER = re.compile(
    rb"\xef\xbb\xbfpath,label,confidence,unknown(,label_\d+,confidence_\d+)*,error"
    rb"(?P<checksum>,version(,novelty)?,checksum)?\r\n"
)
_CONFIDENCE = re.compile(r"[01]\.\d{4}")


def format_predictions(
    results: Sequence[PhotoPrediction | PredictionFailure], version: int
) -> bytes:
    """Return the CSV file for `results`, which the model version `version` produced.

    Every row ends with a checksum of the whole table, which any edit invalidates.
    """
    rank_count = max(len(result["top"]) for result in results if "error" not in result)
    columns = ["path", "label", "confidence", "unknown"]
    for rank in range(2, rank_count + 1):
        columns += [f"label_{rank}", f"confidence_{rank}"]
    columns += ["error", "version", "novelty"]

    rows = []
    for result in results:
        cells = _format_cells(result) | {"version": str(version)}
        rows.append([cells.get(column, "") for column in columns])
    checksum = _compute_checksum(rows)
    return _serialize_rows([[*columns, "checksum"], *([*row, checksum] for row in rows)])


def _format_cells(result: PhotoPrediction | PredictionFailure) -> dict[str, str]:
    cells = {"path": escape_spreadsheet_text(result["path"])}
    if "error" in result:
        return cells | {"error": escape_spreadsheet_text(result["error"])}
    cells["unknown"] = str(result["unknown"]).lower()
    if result["novelty"] is not None:
        cells["novelty"] = f"{result['novelty']:.4f}"
    for rank, entry in enumerate(result["top"], 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells[f"label{suffix}"] = escape_spreadsheet_text(entry["label"])
        cells[f"confidence{suffix}"] = f"{entry['confidence']:.4f}"
    return cells


def _compute_checksum(rows: Sequence[Sequence[str]]) -> str:
    return f"{zlib.crc32(json.dumps(rows).encode()):08x}"


def _serialize_rows(rows: Iterable[Sequence[str]]) -> bytes:
    """Encode with a byte-order mark, without which Excel misreads non-ASCII text."""
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue().encode("utf-8-sig")


def is_unedited_predictions_file(path: Path) -> bool:
    """Whether `predict` wrote `path`, and no label or other cell has changed since."""
    if not read_header(path).startswith(b"\xef\xbb\xbfpath,label,confidence,unknown,"):
        return False
    content = path.read_bytes()
    header_match = _HEADER.match(content)
    if not header_match:
        return False
    try:
        header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    except UnicodeDecodeError, csv.Error:
        return False
    if any(len(row) != len(header) for row in rows):
        return False
    if header_match["checksum"]:
        checksum = _compute_checksum([row[:-1] for row in rows])
        return all(row[-1] == checksum for row in rows)
    # A file from before the checksum column must be one that `predict` could have written.
    return content == _serialize_rows([header, *rows]) and all(map(_is_consistent_row, rows))


def _is_consistent_row(row: Sequence[str]) -> bool:
    _, label, confidence, unknown, *lower_ranks, error = row
    if error:
        return not any(row[1:-1])
    labels = [label, *lower_ranks[::2]]
    confidences = [confidence, *lower_ranks[1::2]]
    return (
        unknown in ("true", "false")
        and all(labels)
        and len(set(labels)) == len(labels)
        and all(map(_CONFIDENCE.fullmatch, confidences))
        and confidences == sorted(confidences, reverse=True)
    )
