"""Selecting the Parquet shards of each split, and reading their rows."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from everlearn.data.class_names import disambiguate_class_names, index_class_names
from everlearn.data.listing.splits import (
    EVALUATION_SPLITS,
    Split,
    find_split_in_file_name,
    parse_split_name,
)
from everlearn.errors import UserError
from everlearn_runtime.decoding.image_file import UnreadableImageError

_IMAGE_COLUMNS = ("img", "image")
_LABEL_COLUMNS = ("fine_label", "label", "labels")
_MISSING_LABELS = (-1, None, "")
_BATCH_ROW_COUNT = 256


class Row(NamedTuple):
    shard: Path
    number: int
    content: bytes  # the image file

    def __str__(self) -> str:
        return f"Row {self.number} of {self.shard}"


@contextmanager
def translate_read_errors(source: Path | Row) -> Iterator[None]:
    """Raise a `UserError` that names `source` if it cannot be read."""
    try:
        yield
    except (OSError, pa.ArrowException, UnreadableImageError) as error:
        raise UserError(
            f"{source} cannot be read ({error}). Replace it with a good copy."
        ) from None


def select_splits(shards: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the training shards, and those of the first evaluation split that has labels."""
    train_shards = _select_split(shards, "train")
    if not train_shards:
        raise UserError(f"{shards[0].parent} has no train-*.parquet. Add the train split.")
    problem = "has no test-*.parquet. Add the test split."
    for split in EVALUATION_SPLITS:
        test_shards = _select_split(shards, split)
        if any(_has_labels(shard) for shard in test_shards):
            return train_shards, test_shards
        if test_shards:
            problem = (
                f"has no labels in its {split} split. Add a labelled test or validation split."
            )
    raise UserError(f"{shards[0].parent} {problem}")


def _select_split(shards: Sequence[Path], split: Split) -> list[Path]:
    selected = [
        shard
        for shard in shards
        if split == (find_split_in_file_name(shard.name) or parse_split_name(shard.parent.name))
    ]
    # A prefix wins over a word further on: test-0.parquet over extra-test-0.parquet.
    selected = [shard for shard in selected if shard.name.lower().startswith(split)] or selected
    if not selected:
        return []
    directory = selected[0].parent
    if any(shard.parent != directory for shard in selected):
        example = directory.parent if parse_split_name(directory.name) else directory
        raise UserError(f"{example.parent} holds several data sets. Give one, as {example}.")
    numbered = re.search(r"-of-(\d+)", selected[0].name)
    if numbered and int(numbered[1]) != len(selected):
        raise UserError(
            f"{directory} has {len(selected)} {split} shards, but their names say "
            f"{int(numbered[1])}. Add the missing ones, or remove the copies."
        )
    return selected


def _find_column(shard: Path, schema: Any, names: Sequence[str]) -> str:
    for name in names:
        if name in schema.names:
            return name
    raise UserError(
        f"{shard} has no column {' or '.join(names)}, only {', '.join(schema.names)}. Rename one."
    )


def _has_labels(shard: Path) -> bool:
    with translate_read_errors(shard):
        column_names = pq.read_schema(shard).names
    if not set(_LABEL_COLUMNS) & set(column_names):
        return False
    return any(label not in _MISSING_LABELS for label in _read_label_column(shard))


def _read_label_column(shard: Path) -> list[Any]:
    with translate_read_errors(shard), pq.ParquetFile(shard) as file:
        column = _find_column(shard, file.schema_arrow, _LABEL_COLUMNS)
        return file.read([column], use_threads=False)[column].to_pylist()


def read_class_names(shard: Path) -> list[str]:
    """Return the name of each class number in Hugging Face's schema metadata, if there is any.

    Numbers that share a name, as ImageNet's two "crane" do, stay distinct: "crane (134)".
    """
    with translate_read_errors(shard):
        schema = pq.read_schema(shard)
    column = _find_column(shard, schema, _LABEL_COLUMNS)
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names", [])
    return disambiguate_class_names([str(name) for name in names])


def read_labels(
    shards: Sequence[Path], default_names: Sequence[str]
) -> tuple[list[int], tuple[str, ...]]:
    """Return each row's class index, and the classes in the order of their numbers.

    Args:
        shards: The shards of one split.
        default_names: The names of the class numbers in shards that have none of their own.
    """
    row_names = []
    sort_keys: dict[str, tuple[bool, int | str]] = {}
    for shard in shards:
        names = read_class_names(shard) or default_names
        for number, label in enumerate(_read_label_column(shard)):
            is_numbered = bool(names) and isinstance(label, int | float)
            is_valid = label in range(len(names)) if is_numbered else isinstance(label, int | str)
            if not is_valid or label in _MISSING_LABELS:
                raise UserError(
                    f"Row {number} of {shard} has the label {label!r}, which is no class. Label it."
                )
            name = names[int(label)] if is_numbered else str(label)
            sort_keys.setdefault(name, (isinstance(label, str), label))
            row_names.append(name)
    if not row_names:
        raise UserError(f"{shards[0]} has no rows. Give shards that hold images.")
    return index_class_names(row_names, sort_keys.__getitem__)


def read_rows(shards: Sequence[Path]) -> Iterator[Row]:
    """Yield the image file in each row of `shards`."""
    for shard in shards:
        with translate_read_errors(shard), pq.ParquetFile(shard) as file:
            column = _find_column(shard, file.schema_arrow, _IMAGE_COLUMNS)
            batches = file.iter_batches(_BATCH_ROW_COUNT, columns=[column])
            images = chain.from_iterable(batch[column].to_pylist() for batch in batches)
            for number, image in enumerate(images):
                content: Any = image.get("bytes") if isinstance(image, dict) else image
                row = Row(shard, number, content)
                if not isinstance(content, bytes):
                    raise UserError(f"{row} holds no image file. Embed the images in the shards.")
                yield row
