"""The record of learned images as named tensors, and back."""

import numpy as np
import torch
from torch import Tensor

from everlearn.core import SeenImages, TensorReader
from everlearn.serialization import schema

_TERMINATOR = "\0"  # of each source name; no file name contains it
_ENCODING_ERRORS = "surrogatepass"  # a surrogate represents an undecodable byte of a file name


def serialize_seen_images(seen: SeenImages) -> dict[str, Tensor]:
    """Return the tensors of `seen`. Without files, it has no source names or versions."""
    tensors = {schema.SEEN_COUNTS: seen.counts, schema.SEEN_FILE_HASHES: seen.file_hashes}
    if seen.source_names:
        text = "".join(name + _TERMINATOR for name in seen.source_names)
        content = np.frombuffer(text.encode(errors=_ENCODING_ERRORS), np.uint8)
        tensors[schema.SEEN_SOURCE_NAMES] = torch.tensor(content)
        tensors[schema.SEEN_VERSIONS] = seen.versions
    return tensors


def read_seen_images(reader: TensorReader, output_count: int, has_records: bool) -> SeenImages:
    """Return the record that `serialize_seen_images` stored.

    Args:
        reader: The state's tensors.
        output_count: The state's number of outputs.
        has_records: Whether source names and versions are stored. Earlier releases lack them.
    """
    counts = reader.read(schema.SEEN_COUNTS, [output_count], torch.long)
    file_hashes = reader.read(schema.SEEN_FILE_HASHES, [None, 2], torch.long)
    file_count = len(file_hashes)
    if not has_records:
        versions = torch.zeros(file_count, dtype=torch.long)
        return SeenImages(counts, file_hashes, ("",) * file_count, versions)
    versions = reader.read(schema.SEEN_VERSIONS, [file_count], torch.long)
    content = reader.read(schema.SEEN_SOURCE_NAMES, [None], torch.uint8).numpy().tobytes()
    try:
        names = content.decode(errors=_ENCODING_ERRORS).split(_TERMINATOR)[:-1]
    except UnicodeDecodeError:
        raise reader.make_error(schema.SEEN_SOURCE_NAMES, "is not UTF-8") from None
    if len(names) != file_count:
        raise reader.make_error(schema.SEEN_SOURCE_NAMES, f"does not hold {file_count} names")
    return SeenImages(counts, file_hashes, tuple(names), versions)
