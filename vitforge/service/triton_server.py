"""A model as Triton Inference Server describes it: its configuration and its repository's files."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from vitforge.bundle import ModelSpec
from vitforge.engines.tensorrt import trtexec
from vitforge.names import INPUT, OUTPUT
from vitforge.tasks.table import task_of

VERSION = "1"
# Tells `parity --url` which gate the server is held to.
PRECISION_KEY = "vitforge_precision"
_ENUM_FIELDS = ("data_type", "format", "kind")


def model_config(name: str, model: ModelSpec, precision: str, platform: str) -> dict[str, Any]:
    """The server's ModelConfig, in its JSON form. `dims` leave out the batch."""
    data_type, layout = ("UINT8", "NHWC") if model.input == "uint8" else ("FP32", "NCHW")
    parameters = {
        PRECISION_KEY: precision,
        "vitforge_preprocess": json.dumps(asdict(model.preprocess)),
        "vitforge_random_weights": json.dumps(model.random_weights),
    }
    return {
        "name": name,
        "platform": platform,
        "max_batch_size": model.max_batch,
        "input": [
            {
                "name": INPUT,
                "data_type": f"TYPE_{data_type}",
                "format": f"FORMAT_{layout}",
                "dims": list(model.input_shape(0)[1:]),
            }
        ],
        "output": [
            {"name": output, "data_type": "TYPE_FP32", "dims": list(shape)}
            for output, shape in model.output_shapes.items()
        ],
        "dynamic_batching": {},
        "parameters": {key: {"string_value": value} for key, value in parameters.items()},
    }


def model_files(name: str, model: ModelSpec, precision: str, graph: bytes) -> dict[str, bytes]:
    """The model's folder, but for `1/model.plan`, which the server's TensorRT must build."""
    config = model_config(name, model, precision, "tensorrt_plan")
    config["instance_group"] = [{"count": 2, "kind": "KIND_GPU"}]  # to overlap copies and compute
    texts = {"build.sh": _build_script(model, precision)}
    if task_of(model).has_classes:
        client = resources.files(__package__) / "triton_server_client.py.txt"
        texts["client.py"] = client.read_text("utf-8")
    if task_of(model).has_classes and not model.classes.are_numbered:
        config["output"][list(model.output_shapes).index(OUTPUT)]["label_filename"] = "labels.txt"
        texts["labels.txt"] = "".join(" ".join(x.split()) + "\n" for x in model.classes.names)
    config["parameters"] = [{"key": k, "value": v} for k, v in config["parameters"].items()]
    texts["config.pbtxt"] = "".join(f"{line}\n" for line in _text_format(config))
    return {f"{precision}.onnx": graph} | {file: text.encode() for file, text in texts.items()}


def _build_script(model: ModelSpec, precision: str) -> str:
    graph, engine, cache = map(Path, (f"{precision}.onnx", "model.plan.partial", "timing.cache"))
    _, *arguments = trtexec.command("trtexec", graph, engine, cache, model, gpu_index=0)
    lines = [
        "#!/bin/sh",
        "# Run this in the Triton container, on the GPU that will serve: an engine fits only",
        "# the TensorRT version and GPU that built it. Then check it with `vitforge parity --url`.",
        "set -eu",
        'cd "$(dirname "$0")"',
        f'PATH="$PATH:{trtexec.USUAL_FOLDER}"',
        " \\\n  ".join(["trtexec", *map(shlex.quote, arguments)]),
        f"mkdir -p {VERSION}",
        f"mv model.plan.partial {VERSION}/model.plan",
    ]
    return "\n".join(lines) + "\n"


def _text_format(message: dict[str, Any]) -> Iterator[str]:
    for field, values in message.items():
        for value in values if isinstance(values, list) and field != "dims" else [values]:
            if isinstance(value, dict):
                yield from (f"{field} {{", *(f"  {line}" for line in _text_format(value)), "}")
            else:
                text = value if field in _ENUM_FIELDS else json.dumps(value, ensure_ascii=False)
                yield f"{field}: {text}"
