"""A miniature bundle for each task."""

from dataclasses import replace

import onnx
from onnx import helper

from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.classes import Classes
from vitforge.engines.onnxruntime.backend import OnnxRuntimeCpu
from vitforge.pipeline.build import ENGINE_RECIPE
from vitforge.pipeline.editing import editing
from vitforge.pipeline.portable_graphs import add_graph


def from_pyramid(bundle, task, **changes):
    """A bundle whose logits are a pyramid's first map, [32, 14, 14]. Its reference is its graph."""
    pipeline.export(small_swin(), bundle, output="pyramid")
    old = open_bundle(bundle)
    graph = onnx.load(bundle / "fp32.onnx")
    graph.graph.node.append(helper.make_node("Identity", ["stride4"], ["logits"]))
    graph.graph.output[0].name = "logits"
    shapes = {"logits": (32, 14, 14), "stride8": (64, 7, 7)}
    names = Classes(tuple(f"<b>{n}" for n in range(32 * (task == "segmentation"))))
    spec = replace(
        old.model,
        output="logits",
        output_shapes=shapes,
        task=task,
        classes=names,
        ignore_index=255,
        **changes,
    )
    probes = old.read(old.require("probes"))
    with editing(bundle, model=spec) as draft:
        draft.add("probes", "probes.safetensors", probes, [])
        add_graph(draft, "fp32", graph.SerializeToString(), [], "")
        draft.add_as_engine(
            draft.require("graph", "fp32"), OnnxRuntimeCpu().build_target(), ENGINE_RECIPE
        )
    return bundle
