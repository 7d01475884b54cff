"""The endpoints that run models: `predict` and `classify` on files, and `infer` on tensors."""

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
from vitforge.data.decoding import Encoded
from vitforge.data.masks import palette
from vitforge.errors import InputError
from vitforge.names import INPUT, OUTPUT
from vitforge.options import TOP_K
from vitforge.outputs import Outputs, join_batches, value_count
from vitforge.service import kserve
from vitforge.service.answers import answer, answer_fields
from vitforge.service.kserve import InferRequest, Parameters, Tensor
from vitforge.service.online.admission import Ticket, image_bytes
from vitforge.service.online.bodies import read_body, read_images
from vitforge.service.online.models import HASH_FIELD, ServedModel
from vitforge.service.triton_server import VERSION
from vitforge.tasks.task import PictureSize

T = TypeVar("T")

# About what one value of a reply takes: raw, as a JSON number, and as a class with its label.
_RAW_BYTES, _JSON_BYTES, _CLASS_BYTES = 4, 24, 256
# Converting more text than this would hold up the event loop for over a millisecond.
_QUICK_BYTES = 64 << 10


async def predict(model: ServedModel, request: web.Request, ticket: Ticket) -> web.Response:
    """Any task's answers. A file, such as a mask's PNG, is given as base64."""
    spec, task = model.spec, model.classifier.task
    images, in_form = await read_images(request, ticket)
    predictor = model.classifier.predictor(top_k := _top_k(request.query.get("top_k", in_form)))
    fields = answer_fields(spec, overlay=_is_set(request, "overlay"))
    as_png = task.has_masks and request.headers.get("Accept") == "image/png"
    if as_png and len(images) > 1:
        raise InputError("A PNG reply holds one mask. Send one image, or accept JSON.")

    def finish(image: Encoded, outputs: Outputs, size: PictureSize) -> bytes:
        found = answer(spec, predictor(outputs, size), fields, image)
        if task.has_masks:
            colours = palette(len(spec.classes.names))[found["indices"]]
            found["colours"] = [f"#{colour.tobytes().hex()}" for colour in colours]
            found["width"], found["height"] = size
        return found["mask"] if as_png else msgspec.json.encode(found)

    # A mask's size is known only once it is made, so whatever passes this is charged then.
    expected = _answer_bytes(model, task.top_k(top_k))
    ticket.charge(len(images) * (image_bytes(spec) + expected))
    jobs = [model.scheduler.submit_image(image, partial(finish, image)) for image in images]
    texts = await model.gather(jobs, lambda text: ticket.charge(max(0, len(text) - expected)))
    if as_png:
        return web.Response(body=texts[0], content_type="image/png")
    reply = {
        "task": task.name,
        HASH_FIELD: model.hash,
        "predictions": list(map(msgspec.Raw, texts)),
    }
    return web.Response(body=msgspec.json.encode(reply), content_type="application/json")


async def classify(model: ServedModel, request: web.Request, ticket: Ticket) -> web.Response:
    model.classifier.task.require_predictions(model.spec)
    if not model.classifier.task.has_classes:
        raise InputError(
            f"This model's task is {model.classifier.task.name}, so it has no classes to rank. "
            "Post the images to /v1/models/NAME/predict."
        )
    images, in_form = await read_images(request, ticket)
    top_k = _top_k(request.query.get("top_k", in_form)) or TOP_K
    predictor = model.classifier.predictor(top_k)

    def finish(outputs: Outputs, size: PictureSize) -> msgspec.Raw:
        found = predictor(outputs, size)
        ranked = zip(found.indices, found.labels, found.probabilities, strict=True)
        classes = [{"index": i, "label": name, "probability": share} for i, name, share in ranked]
        return msgspec.Raw(msgspec.json.encode(classes))

    ticket.charge(len(images) * (image_bytes(model.spec) + _answer_bytes(model, top_k)))
    texts = await model.gather([model.scheduler.submit_image(image, finish) for image in images])
    body = msgspec.json.encode({HASH_FIELD: model.hash, "predictions": texts})
    return web.Response(body=body, content_type="application/json")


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
    parts = await model.gather(model.scheduler.submit_tensor(batch))
    outputs = parts[0] if len(parts) == 1 else join_batches(parts)
    reply, headers = await _convert(partial(_reply, model, message.id, wanted, outputs), text_bytes)
    return web.Response(body=reply, headers=headers)


async def _convert(work: Callable[[], T], text_bytes: int) -> T:
    return work() if text_bytes <= _QUICK_BYTES else await asyncio.to_thread(work)


def _top_k(text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and len(text) < 10 and int(text)):
        raise InputError(f"top_k must be a whole number from 1, not {text[:20]!r}.")
    return int(text) if text else None


def _is_set(request: web.Request, name: str) -> bool:
    if (text := request.query.get(name, "false").lower()) not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false, not {text[:20]!r}.")
    return text in ("true", "1")


def _answer_bytes(model: ServedModel, top_k: int | None) -> int:
    """About how long one image's answer is. The outputs behind it never wait in the queue."""
    spec, task = model.spec, model.classifier.task
    if task.has_masks:
        return math.prod(spec.preprocess.size)
    if task.has_classes:
        return min(top_k or len(spec.classes.names), len(spec.classes.names)) * _CLASS_BYTES
    return value_count(spec.output_shapes) * _JSON_BYTES


def _only_input(message: InferRequest, spec: ModelSpec) -> Tensor:
    expected = (INPUT, kserve.datatype_of(spec.input_dtype), list(spec.input_shape(0)[1:]))
    given = [(tensor.name, tensor.datatype, tensor.shape[1:]) for tensor in message.inputs]
    if given != [expected] or not message.inputs[0].shape[0]:
        came = "; ".join(f"{t.name[:40]!r} {t.datatype[:10]} {t.shape}" for t in message.inputs[:3])
        raise InputError(
            f"The model takes one input, {INPUT!r} {expected[1]} {['N', *expected[2]]} with N from "
            f"1, and was sent {came or 'none'}. Post image files to /v1/models/NAME/predict."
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
    labels = {OUTPUT: model.labels}
    tensors = [
        (
            name,
            kserve.classification(outputs[name], k, labels.get(name, ())) if k else outputs[name],
            is_binary,
        )
        for name, (is_binary, k) in wanted.items()
    ]
    parameters = {HASH_FIELD: model.hash}
    fields = {"model_name": model.name, "model_version": VERSION, "parameters": parameters}
    return kserve.write_message(fields if id is None else {"id": id, **fields}, "outputs", tensors)
