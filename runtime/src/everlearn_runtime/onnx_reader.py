"""Reading an ONNX file at the level of protobuf's wire format, without an ONNX library.

Given a whole file as bytes, onnxruntime copies its weights several times, which is most of a cold
start. So they are read into one buffer, which the model then references as external data.
"""

import io
import os
from collections.abc import Sequence

import numpy as np

WEIGHTS_LOCATION = "weights"
_MIN_EXTERNAL_BYTES = 4096  # shape inference must be able to read the small tensors
_ALIGNMENT = 64

_VARINT = 0
_LENGTH_DELIMITED = 2
# Field numbers of onnx.proto.
_RAW_DATA_PATH = (7, 5, 9)  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_OUTPUT_NAME_PATH = (7, 12, 1)  # ModelProto.graph, GraphProto.output, ValueInfoProto.name
_EXTERNAL_DATA_FIELD = 13
_DATA_LOCATION_FIELD = 14
_EXTERNAL_LOCATION = 1


class OnnxReader:
    """Splits `file` into a serialized model and the large initializers of its main graph.

    Attributes:
        content: The model, which references `weights` as the external file `WEIGHTS_LOCATION`.
        weights: A buffer of bytes.

    Raises:
        ValueError: If the file is truncated, or is not a protobuf message.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        byte_count = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._file = file
        self._weights_end = 0
        max_padding = _ALIGNMENT * (byte_count // _MIN_EXTERNAL_BYTES + 1)
        self.weights = np.empty(byte_count + max_padding, np.uint8)
        self.content = self._read_message(byte_count, _RAW_DATA_PATH)

    def declare_output(self, name: str) -> None:
        """Make the graph's value `name` an output. Protobuf merges concatenated messages."""
        payload = name.encode()
        for field_number in reversed(_OUTPUT_NAME_PATH):
            payload = _encode_field(field_number, payload)
        self.content += payload

    def _read_message(self, end: int, path: Sequence[int]) -> bytes:
        """Return the message that ends at the offset `end`, without the large fields at `path`."""
        fields = []
        while self._file.tell() < end:
            field_number, wire_type = divmod(self._read_varint(), 8)
            value = self._read_varint()
            if wire_type == _VARINT:
                fields.append(_encode_field(field_number, value))
                continue
            field_end = self._file.tell() + value
            if wire_type != _LENGTH_DELIMITED or field_end > end:
                raise ValueError("it is truncated, or is not an ONNX file")
            if field_number != path[0] or value < _MIN_EXTERNAL_BYTES:
                fields.append(_encode_field(field_number, self._file.read(value)))
            elif len(path) > 1:
                fields.append(_encode_field(field_number, self._read_message(field_end, path[1:])))
            else:
                fields.append(self._read_weights(value))
        return b"".join(fields)

    def _read_weights(self, byte_count: int) -> bytes:
        """Append the next `byte_count` bytes to `weights`, and return a tensor's reference."""
        offset = self._weights_end + -self._weights_end % _ALIGNMENT
        self._weights_end = offset + byte_count
        if self._file.readinto(self.weights[offset : self._weights_end].data) < byte_count:
            raise ValueError("it is truncated")
        entries = {"location": WEIGHTS_LOCATION, "offset": offset, "length": byte_count}
        fields = [_encode_field(_DATA_LOCATION_FIELD, _EXTERNAL_LOCATION)]
        for key, value in entries.items():
            entry = _encode_field(1, key.encode()) + _encode_field(2, str(value).encode())
            fields.append(_encode_field(_EXTERNAL_DATA_FIELD, entry))
        return b"".join(fields)

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._file.read(1)
            if not byte:
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ValueError("it is truncated, or is not an ONNX file")


def _encode_field(field_number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(field_number << 3 | _VARINT) + _encode_varint(value)
    tag = _encode_varint(field_number << 3 | _LENGTH_DELIMITED)
    return tag + _encode_varint(len(value)) + value


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
