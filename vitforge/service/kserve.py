"""Tensors on the wire, by the KServe v2 protocol.

Triton Inference Server's binary and classification extensions are supported.
A message is a JSON object. If a header gives that object's length, raw tensors follow it.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from vitforge.errors import InputError

JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES: dict[str, np.dtype[Any]] = {"UINT8": np.dtype("u1"), "FP32": np.dtype("<f4")}
# JSON numbers are converted this many at a time: as Python objects they take 8 times the room.
_CHUNK = 1 << 16
_MAX_OBJECTS = 1000
_JSON_LISTS = {"UINT8": list[Annotated[int, msgspec.Meta(ge=0, le=255)]], "FP32": list[float]}

_NOT_NESTING = bytes(set(range(256)) - set(b"[],"))
_MAX_DEPTH = 16

Count = Annotated[int, msgspec.Meta(ge=0)]
Message = TypeVar("Message")


class Parameters(msgspec.Struct, frozen=True):
    """Of a request, a tensor or a requested output. Those that we do not know are ignored."""

    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: Count | None = None
    classification: Count = 0
    shared_memory_region: str | None = None


class Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[Count], msgspec.Meta(max_length=8)]
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: Parameters | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None


class Wanted(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class InferRequest(msgspec.Struct):
    inputs: list[Tensor]
    id: str | None = None
    outputs: list[Wanted] | None = None
    parameters: Parameters | None = None


class InferResponse(msgspec.Struct):
    outputs: list[Tensor]


def datatype_of(dtype: np.dtype[Any]) -> str:
    return next((name for name, known in DATATYPES.items() if known == dtype), "BYTES")


def parse(
    body: bytes, headers: Mapping[str, str], kind: type[Message]
) -> tuple[Message, memoryview]:
    """The JSON object, with its tensors' data still unread, and the raw bytes after it."""
    length = headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise InputError(f"{JSON_LENGTH} is {length!r}, but the body has {len(body)} bytes.")
    text, raw = memoryview(body)[: int(length)], memoryview(body)[int(length) :]
    if body.count(b"{", 0, len(text)) > _MAX_OBJECTS:
        raise InputError(f"The message has over {_MAX_OBJECTS} JSON objects. Send one input.")
    try:
        return msgspec.json.decode(text, type=kind), raw
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"The body is not a KServe v2 inference message ({error}). Send UTF-8 JSON; if raw "
            f"tensors follow it, give its length in {JSON_LENGTH}."
        ) from error


def raw_request(name: str, dtype: np.dtype[Any], shape: Sequence[int], size: int) -> InferRequest:
    """What a body of `size` bytes with no JSON stands for: one input, and every output raw.

    As in Triton Inference Server, `shape` is a batch of one. A longer body is not taken for a
    larger batch, since one FP32 image has as many bytes as four UINT8 ones.
    """
    tensor = Tensor(name, datatype_of(dtype), list(shape))
    tensor.parameters = Parameters(binary_data_size=size)
    return InferRequest([tensor], parameters=Parameters(binary_data_output=True))


def read_tensor(tensor: Tensor, raw: memoryview) -> NDArray[Any]:
    """`raw` is this tensor's own part of the raw bytes. Its datatype is one of DATATYPES."""
    dtype, count = DATATYPES[tensor.datatype], math.prod(tensor.shape)
    if tensor.binary_size is not None:
        if not tensor.binary_size == len(raw) == count * dtype.itemsize:
            raise InputError(
                f"{tensor.name} has shape {tensor.shape}, which takes {count * dtype.itemsize} "
                f"bytes, but its binary_data_size is {tensor.binary_size} and {len(raw)} came."
            )
        # The JSON before it has any length, and backends may count on aligned floats.
        return np.require(np.frombuffer(raw, dtype), requirements="A").reshape(tensor.shape)
    text = bytes(tensor.data)
    numbers = text.translate(None, b"[]")
    if (given := numbers.count(b",") + bool(numbers.strip())) != count:
        raise InputError(
            f"{tensor.name} has shape {tensor.shape}, which takes {count} values, but its `data` "
            f"has {given}."
        )
    if not _is_nested_as(text, tensor.shape):
        raise InputError(
            f"The `data` of {tensor.name} is not nested as its shape, {tensor.shape}, so its axes "
            "may be in another order. Transpose it to that shape, and send it nested so or flat."
        )
    try:
        with np.errstate(over="ignore"):
            parts = [
                np.array(msgspec.json.decode(chunk, type=_JSON_LISTS[tensor.datatype]), dtype)
                for chunk in _json_chunks(numbers)
            ]
        return np.concatenate(parts).reshape(tensor.shape)
    except ValueError as error:
        kind = "whole numbers from 0 to 255" if tensor.datatype == "UINT8" else "numbers"
        raise InputError(f"The `data` of {tensor.name} must be {kind} ({error}).") from error


def write_message(
    fields: dict[str, Any], key: str, tensors: Sequence[tuple[str, NDArray[Any], bool]]
) -> tuple[bytes, dict[str, str]]:
    """The body and headers. Each of `tensors` is a name, its values and whether they go raw."""
    described, blobs = [], []
    for name, values, is_binary in tensors:
        tensor: dict[str, Any] = {"name": name, "datatype": datatype_of(values.dtype)}
        tensor["shape"] = values.shape
        if is_binary:
            blobs.append(_raw(values))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = _json(values.reshape(-1))
        described.append(tensor)
    text = msgspec.json.encode({**fields, key: described})
    if not blobs:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return b"".join([text, *blobs]), headers


def classification(values: NDArray[Any], count: int, labels: Sequence[str]) -> NDArray[Any]:
    """Each row's `count` largest as `value:index`, then `:label` if there are labels."""
    rows = values.reshape(len(values), -1)
    best = np.argsort(-rows, axis=1, kind="stable")[:, :count]

    def text(value: np.float32, index: int) -> str:
        number = np.format_float_positional(value, trim="-")
        return f"{number}:{index}:{labels[index]}" if labels else f"{number}:{index}"

    pairs = zip(rows, best.tolist(), strict=True)
    return np.array([[text(row[i], i) for i in indices] for row, indices in pairs], object)


def _is_nested_as(text: bytes, shape: Sequence[int]) -> bool:
    """Whether each level of lists holds whole axes of `shape`. A flat list holds them all."""
    if text.startswith(b"[") and text.count(b"[") == 1:
        return True
    skeleton = text.translate(None, _NOT_NESTING)
    depth = len(skeleton) - len(skeleton.lstrip(b"["))
    whole_axes = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    expected, inner = b"", 1
    for level in range(1, min(depth, _MAX_DEPTH) + 1):
        values = skeleton.count(b",", 0, skeleton.find(b"]" * level)) + 1
        if values not in whole_axes:
            return False
        expected, inner = b"[%b]" % b",".join([expected] * (values // inner)), values
    return skeleton == expected


def _json_chunks(numbers: bytes) -> Iterator[bytes]:
    start = 0
    while (comma := numbers.find(b",", start + 4 * _CHUNK)) >= 0:
        yield b"[%b]" % numbers[start:comma]
        start = comma + 1
    yield b"[%b]" % numbers[start:]


def _json(flat: NDArray[Any]) -> msgspec.Raw:
    starts = range(0, len(flat), _CHUNK)
    chunks = (msgspec.json.encode(flat[start : start + _CHUNK].tolist())[1:-1] for start in starts)
    return msgspec.Raw(b"[%b]" % b",".join(chunks))


def _raw(values: NDArray[Any]) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    texts = (text.encode() for text in values.flat)
    return b"".join(struct.pack("<I", len(text)) + text for text in texts)
