"""The kinds of file that the photo commands write."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from everlearn.errors import UserError
from everlearn.photos.predictions_csv import is_unedited_predictions_file
from everlearn.storage import PathLike
from everlearn.storage.output_files import OutputKind, check_output, is_html_page
from everlearn_runtime.decoding.decode import IMAGE_SUFFIXES

_ONNX_TAIL_BYTES = 4096
# The protobuf entry of the metadata key "preprocess". ONNX serializes metadata after the graph.
_ONNX_METADATA = re.compile(rb'\n\npreprocess\x12.{1,2}\{"height": .*"steps": "', re.DOTALL)


def _is_exported_model(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _ONNX_TAIL_BYTES))
        return _ONNX_METADATA.search(file.read()) is not None


def _is_evaluation_report(path: Path) -> bool:
    return is_html_page(path, rb"Evaluation of .*, version \d+")


def _is_triage_report(path: Path) -> bool:
    return is_html_page(path, rb"Triage for .*, version \d+")


_KINDS = {
    ".csv": OutputKind("a predictions file", is_unedited_predictions_file),
    ".html": OutputKind("an evaluation report", _is_evaluation_report),
    "triage.html": OutputKind("a triage report", _is_triage_report),
    ".onnx": OutputKind("an exported model", _is_exported_model),
}


def check_photo_output(path: PathLike, kind: str, inputs: Iterable[PathLike | None]) -> Path:
    """Return `path` if an output of `kind` may be written there.

    Args:
        path: The output path that the user gave.
        kind: ".csv", ".html" (an evaluation), "triage.html" or ".onnx".
        inputs: The files that the same command reads.
    """
    if Path(path).suffix.lower() in {"", *IMAGE_SUFFIXES}:
        suffix = kind[kind.index(".") :]
        raise UserError(f"{path} is not the name of a {suffix} file. Give one with that suffix.")
    return check_output(path, _KINDS[kind], inputs=inputs)
