"""Whole miniature models through the CPU kernels."""

import hashlib

import numpy as np
import pytest
import torch

from tests.support.miniatures import MEAN, PVT, STD, relative_error, small_epvt, small_swin
from tests.support.swin_v2 import small_swin_v2
from vitforge.calibration.quantised import serialise_layers
from vitforge.calibration.scales import Calibration
from vitforge.data.preprocess import Preprocess
from vitforge.data.probes import make_probes
from vitforge.engines.fused.cpu.packing import Packer
from vitforge.engines.fused.cpu.runner import Session
from vitforge.engines.fused.quantising import with_quantised_layers
from vitforge.export.program import write_program
from vitforge.models.pixels import as_tuple, folded, output_shapes

WIDE = {"widths": (32, 160), "heads": (1, 2)}
MODELS = {
    "swin": lambda: small_swin((56, 112), width=96, depths=(2, 1, 1), heads=(3, 6, 12)),
    "swin, padded": lambda: small_swin((68, 60), depths=(2, 2, 2), heads=(2, 4, 4)),
    "swin, window 12": lambda: small_swin((100, 96), window=12, depths=(2, 1)),
    "swin, padded first": lambda: small_swin((34, 37), windowing="detection"),
    "swin, normed maps": lambda: small_swin(map_norms=(0, 1)),
    "swin v2": lambda: small_swin_v2((64, 128), width=96, depths=(2, 1, 1), heads=(3, 6, 12)),
    "swin v2, padded": lambda: small_swin_v2((68, 44), depths=(2, 2, 1), heads=(2, 4, 4)),
    "swin v2, window 16": lambda: small_swin_v2((128, 72), window=16, windowing="torchvision"),
    "epvt": lambda: small_epvt((170, 44), **WIDE),
    "epvt, kernel 5": lambda: small_epvt((76, 260), kernel_size=5, **WIDE),
    "epvt, kernel 7": lambda: small_epvt((130, 61), kernel_size=7, attention_norm="before", **WIDE),
    "epvt, ablated": lambda: small_epvt((32, 32), sif_conv=False, cffn_conv=False, **WIDE),
    "pvt": lambda: small_epvt((68, 44), reduction="conv", reduction_ratios=(4, 1), **PVT, **WIDE),
    "pvt, pooled": lambda: small_epvt((60, 60), relu_before_conv=True, **PVT, **WIDE),
}


def program_of(ready, quantised):
    program, model = write_program(ready), ready.model
    if not quantised:
        return program
    calibration = Calibration(ready, model.head_name, make_probes(model.config.size, 8, seed=1))
    layers = calibration.scales("int8", 1.0).layers
    scales = serialise_layers(layers, "int8")
    return with_quantised_layers(program, scales, layers, keep_floats=False)


def digest_of_logits():
    """test_instruction_sets.py compares this between instruction sets."""
    digest = hashlib.sha256()
    for name in ("swin, padded", "swin v2", "epvt"):
        ready = folded(model := MODELS[name](), MEAN, STD)
        session = Session(program_of(ready, quantised=True), Packer(), 1, ["logits"], np.uint8)
        digest.update(session(make_probes(model.config.size, 3))["logits"].tobytes())
    return digest.hexdigest()


def run(model, output="logits", input="uint8", quantised=False):
    """Returns each output's error, having checked that the number of threads changes nothing."""
    size, ready = model.config.size, folded(model, MEAN, STD, output, input)
    program, images = program_of(ready, quantised), make_probes(size, 3)
    if input == "float":
        images = Preprocess(size, size).normalise(images)
    packer, names = Packer(), list(output_shapes(model, output))
    alone, *shared = (Session(program, packer, n, names, images.dtype)(images) for n in (1, 2, 5))
    for outputs in shared:
        np.testing.assert_equal(outputs, alone)
    expected = as_tuple(ready(torch.from_numpy(images)))
    return [relative_error(alone[n], x.numpy()) for n, x in zip(names, expected, strict=True)]


@pytest.mark.parametrize("name", MODELS)
def test_in_16_bits_every_map_matches_pytorch(name):
    errors = run(MODELS[name](), "pyramid")
    assert len(errors) >= 2 and max(errors) < 4e-3


@pytest.mark.parametrize("name", MODELS)
def test_in_8_bits_logits_match_pytorch(name):
    (error,) = run(MODELS[name](), quantised=True)
    assert 1e-3 < error < 0.02


@pytest.mark.parametrize("name", ["swin, padded first", "epvt"])
def test_embeddings_from_float_input(name):
    (error,) = run(MODELS[name](), "embedding", "float")
    assert error < 3e-3


def test_an_image_that_is_not_finite_gets_no_answer():
    program = write_program(folded(small_swin(), MEAN, STD, input="float"))
    images = np.random.default_rng(0).normal(size=(3, 3, 56, 56)).astype(np.float32)
    images[1, 2, 30, 17] = np.nan
    logits = Session(program, Packer(), 1, ["logits"], images.dtype)(images)["logits"]
    assert np.isfinite(logits).any(1).tolist() == [True, False, True]
