"""What tensorrt-rtx really builds from our graphs. Each check is also shown one that fails it."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.plan_checks import (
    copies_before_attention,
    eight_bit_products,
    fused_attentions,
    overflowing_products,
)
from benchmarks.plan_reader import read_launches
from benchmarks.plans import launches_of
from tests.support.miniatures import FAMILIES, traced
from vitforge import graphs, pipeline
from vitforge.bundle import open_bundle
from vitforge.export.fp16 import retype, to_fp16
from vitforge.models import create_model

pytest.importorskip("tensorrt_rtx")
FORMAT_1 = Path(__file__).parents[1] / "bundle" / "format1"
FULL_SIZE = {"size": (224, 224), "resize": (224, 224)}


@pytest.fixture(scope="module", params=FAMILIES)
def bundle(request, tmp_path_factory, calibration_images):
    path = tmp_path_factory.mktemp("plans")
    pipeline.export(FAMILIES[request.param](), path)
    pipeline.calibrate(
        path, calibration_images, precisions=["int8", "fp8"], max_images=4, max_logit_error=1.0
    )
    return open_bundle(path)


def graph_of(bundle, precision):
    return graphs.parse(bundle.read(bundle.require("graph", precision)))


def launches(bundle, model, batch=8):
    return launches_of(graphs.serialise(model), bundle.model, batch)


def attention_count(model):
    return len(graphs.backbone_nodes(model.graph, "Softmax"))


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_no_product_can_overflow_and_every_attention_is_fused(bundle, precision):
    model = graph_of(bundle, precision)
    found = launches(bundle, model)
    assert len(fused_attentions(found)) == attention_count(model) > 0
    quantised = {node.name for node in graphs.eight_bit_products(model.graph)}
    assert quantised <= {name for launch in eight_bit_products(found) for name in launch.nodes}
    assert bool(quantised) == (precision != "fp16")
    assert not overflowing_products(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_finds_the_overflow_in_a_graph_of_release_0_1(family):
    old = open_bundle(FORMAT_1 / family)
    assert overflowing_products(launches(old, graph_of(old, "int8")))


def test_the_check_finds_an_attention_that_is_not_fused(bundle):
    model = graph_of(bundle, "fp16")
    softmax = graphs.backbone_nodes(model.graph, "Softmax")[0]
    scores = graphs.operand(softmax, 0)
    peaks = graphs.insert_before(softmax, "ReduceMax", scores)  # of all images: it cannot fuse
    softmax.replace_input_with(0, graphs.insert_before(softmax, "Sub", scores, peaks))
    assert len(fused_attentions(launches(bundle, model))) == attention_count(model) - 1


@pytest.mark.parametrize("bundle", ["swin"], indirect=True)
def test_swin_spends_no_launch_on_splitting_q_k_and_v(bundle):
    assert len(copies_before_attention(launches(bundle, retype(graph_of(bundle, "fp32"))))) == 4
    assert not copies_before_attention(launches(bundle, graph_of(bundle, "fp16")))


@pytest.mark.parametrize("bundle", ["epvt"], indirect=True)
def test_epvt_small_moves_a_quarter_less_than_as_traced(bundle):
    """As traced, it moves about as much as the stock export, which takes too long to make here."""
    spec = replace(bundle.model, preprocess=replace(bundle.model.preprocess, **FULL_SIZE))
    graph = graphs.serialise(traced(create_model("epvt_small")))
    before, after = (
        sum(x.nbytes for x in launches_of(graphs.serialise(make(graphs.parse(graph))), spec, 8))
        for make in (retype, to_fp16)
    )
    assert after <= 0.75 * before


PLAN = b"""header {
}
descriptors {
  tensor={ dims={ "rows" 96 } name="x" region="devmem" strides={ 96 1 } type=int8 }
  sub_tensor={ base="x" dims={ "rows" 32 } name="part{0}" strides={ 96 1 } type=int8 }
  tensor={ dims={ "rows" 16 } name="bias" region=consts strides={ 0 1 } type=float }
  tensor={ dims={ "rows" 16 } name="y" region="devmem" strides={ 16 1 } type=half }
  tensor={ dims={ 1 } name="rows" region="system_hmem" strides={ 1 } type=int64 }
}
main {
 label bb1:
  shape_call={ name="sizes" layers="" }
  function={ name=kernel input_args={ "part{0}" "bias" "rows" } output_args={ "y" } layers="\
[ONNX Layer: a/MatMul]
[ONNX Layer: a/Add]" }
  signal={ name="done" stream=0 event=1 layers="" }
}
shape_main {
 label bb2:
  memset={ name="init" output={"49" } src="49i64" }
  mul={ name="mul" output={"rows" } input={"{net}_shapeInput.1" "49" } }
}
"""


def test_the_reader_counts_an_alias_and_works_out_sizes_from_the_batch():
    (launch,) = read_launches(PLAN, 3)
    assert launch.nodes == ("a/MatMul", "a/Add")
    assert [tensor.nbytes for tensor in launch.reads] == [3 * 49 * 32, 16 * 4]
    assert [tensor.shape for tensor in launch.writes] == [(3 * 49, 16)]


@pytest.mark.parametrize("plan", [b"ftrt", PLAN.replace(b'name="bias"', b'name="other"')])
def test_the_reader_fails_sooner_than_count_less(plan):
    with pytest.raises((ValueError, KeyError)):
        read_launches(plan, 3)
