"""A program as a safetensors file: its arrays, and JSON that names them. There is no pickle."""

from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from vitforge.bundle import ModelSpec
from vitforge.engines.fused.program import Array, Program, malformed

_JSON, _HEAD = "program", "head"


def serialise_program(program: Program, head: bytes | None = None) -> bytes:
    """`head` is the ONNX graph of a model's own head, which an engine's file holds too."""
    arrays: dict[str, Array] = {}

    def name_of(array: Array) -> str:
        arrays[name := str(len(arrays))] = np.ascontiguousarray(array)
        return name

    text = msgspec.json.encode(program, enc_hook=name_of)
    files = {_JSON: text, _HEAD: head} if head else {_JSON: text}
    return safetensors.numpy.save(
        arrays | {k: np.frombuffer(v, np.uint8) for k, v in files.items()}
    )


def head_in(data: bytes) -> bytes:
    """Of a file that `parse_program` has accepted."""
    if (head := safetensors.numpy.load(data).get(_HEAD)) is None:
        raise malformed("it lacks the model's head")
    return head.tobytes()


def parse_program(data: bytes, model: ModelSpec) -> Program:
    """Raises EngineError unless it is a sound program with `model`'s input and outputs."""

    def array_of(_: type, name: Any) -> Array:
        return arrays[name]

    try:
        arrays = safetensors.numpy.load(data)
        program = msgspec.json.decode(arrays[_JSON].tobytes(), type=Program, dec_hook=array_of)
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise malformed(repr(error)) from error
    wanted = (model.preprocess.size, list(model.backbone_shapes.values()))
    if (program.size, program.output_shapes()) != wanted:
        raise malformed("its input or outputs are not this bundle's")
    return program
