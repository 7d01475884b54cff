"""The two endpoints that run a model: `classify` on image files, and `infer` on tensors."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.errors import InputError
from vitforge.names import INPUT
from vitforge.options import TOP_K
from vitforge.outputs import Outputs
from vitforge.service import kserve
from vitforge.service.kserve import InferRequest, Parameters, Tensor
from vitforge.service.online.admission import Ticket, image_bytes
from vitforge.service.online.bodies import read_body, read_images
from vitforge.service.online.models import ServedModel
from vitforge.service.triton_server import VERSION

T = TypeVar("T")

# About what one value of a reply takes: raw, as a JSON number, and as a class with its label.
_RAW_BYTES, _JSON_BYTES, _CLASS_BYTES = 4, 24, 256
# Converting more text than this would hold up the event loop for over a millisecond.
_QUICK_BYTES = 64 << 10


async def classify(model: ServedModel, request: web.Request, ticket: Ticket) -> web.Response:
    model.classifier.require_predictions()
    images, in_form = await read_images(request, ticket)
    classes = len(model.spec.classes.names)
    top_k = min(_top_k(request.query.get("top_k", in_form)), classes)
    text_bytes = len(images) * top_k * _CLASS_BYTES
    ticket.charge(len(images) * (image_bytes(model.spec) + classes * _RAW_BYTES) + text_bytes)
    outputs = await model.gather([model.scheduler.submit_image(image) for image in images])

    def reply() -> bytes:
        predictions = [
            [
                {"index": index, "label": label, "probability": probability}
                for index, label, probability in zip(
                    p.indices, p.labels, p.probabilities, strict=True
                )
            ]
            for p in model.classifier.predictions(outputs, top_k)
        ]
        return msgspec.json.encode({"predictions": predictions})

    return web.Response(body=await _convert(reply, text_bytes), content_type="application/json")


async def infer(model: ServedModel, request: web.Request, ticket: Ticket) -> web.Response:
    body = await read_body(request, ticket)
    if request.headers.get(kserve.JSON_LENGTH) == "0":
        one_image = (model.spec.input_dtype, model.spec.input_shape(1))
        message, raw = kserve.raw_request(INPUT, *one_image, len(body)), memoryview(body)
    else:
        message, raw = kserve.parse(body, request.headers, InferRequest)
    tensor, wanted = _only_input(message, model.spec), _wanted_outputs(message, model.spec)
    ticket.require_images_within_limit(count := tensor.shape[0])
    text_bytes = count * _text_bytes(wanted, model.spec)
    is_in_place = tensor.binary_size is not None and tensor.datatype == "UINT8"
    copied_bytes = 0 if is_in_place else count * image_bytes(model.spec)
    ticket.charge(copied_bytes + count * sum(model.spec.output_widths) * _RAW_BYTES + text_bytes)

    batch = await _convert(partial(_read_input, tensor, raw), len(tensor.data))
    outputs = await model.gather(model.scheduler.submit_tensor(batch))
    reply, headers = await _convert(partial(_reply, model, message.id, wanted, outputs), text_bytes)
    return web.Response(body=reply, headers=headers)


async def _convert(work: Callable[[], T], text_bytes: int) -> T:
    return work() if text_bytes <= _QUICK_BYTES else await asyncio.to_thread(work)


def _top_k(text: str | None) -> int:
    if text is not None and not (text.isdecimal() and len(text) < 10 and int(text)):
        raise InputError(f"top_k must be a whole number from 1, not {text[:20]!r}.")
    return int(text or TOP_K)


def _only_input(message: InferRequest, spec: ModelSpec) -> Tensor:
    expected = (INPUT, kserve.datatype_of(spec.input_dtype), list(spec.input_shape(0)[1:]))
    given = [(tensor.name, tensor.datatype, tensor.shape[1:]) for tensor in message.inputs]
    if given != [expected] or not message.inputs[0].shape[0]:
        came = "; ".join(f"{t.name[:40]!r} {t.datatype[:10]} {t.shape}" for t in message.inputs[:3])
        raise InputError(
            f"The model takes one input, {INPUT!r} {expected[1]} {['N', *expected[2]]} with N from "
            f"1, and was sent {came or 'none'}. Post image files to /v1/models/NAME/classify."
        )
    for part in (*message.inputs, *(message.outputs or ())):
        if part.parameters and part.parameters.shared_memory_region:
            raise InputError("This server has no shared memory. Put the tensors in the body.")
    return message.inputs[0]


def _wanted_outputs(message: InferRequest, spec: ModelSpec) -> dict[str, tuple[bool, int]]:
    """By name: whether it goes raw, and how many classes are wanted in place of its values."""
    all_binary, wanted = (message.parameters or Parameters()).binary_data_output, {}
    for output in message.outputs or map(kserve.Wanted, spec.output_shapes):
        if output.name not in spec.output_shapes or output.name in wanted:
            raise InputError(
                f"The output {output.name[:40]!r} is unknown or repeated. The model has "
                f"{', '.join(spec.output_shapes)}."
            )
        asked = output.parameters or Parameters()
        classes = min(asked.classification, math.prod(spec.output_shapes[output.name]))
        wanted[output.name] = (
            all_binary if asked.binary_data is None else asked.binary_data,
            classes,
        )
    return wanted


def _text_bytes(wanted: dict[str, tuple[bool, int]], spec: ModelSpec) -> int:
    return sum(
        classes * _CLASS_BYTES
        or (not is_binary) * math.prod(spec.output_shapes[name]) * _JSON_BYTES
        for name, (is_binary, classes) in wanted.items()
    )


def _read_input(tensor: Tensor, raw: memoryview) -> NDArray[Any]:
    batch = kserve.read_tensor(tensor, raw)
    if batch.dtype.kind == "f" and not np.isfinite(batch).all():
        raise InputError(f"{INPUT} holds NaN or infinity. Send normalised pixels.")
    return batch


def _reply(
    model: ServedModel, id: str | None, wanted: dict[str, tuple[bool, int]], outputs: Outputs
) -> tuple[bytes, dict[str, str]]:
    model.classifier.require_finite(outputs)
    labels = model.labels
    tensors = [
        (name, kserve.classification(outputs[name], k, labels) if k else outputs[name], is_binary)
        for name, (is_binary, k) in wanted.items()
    ]
    fields = {"model_name": model.name, "model_version": VERSION}
    return kserve.write_message(fields if id is None else {"id": id, **fields}, "outputs", tensors)
