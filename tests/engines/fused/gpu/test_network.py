"""Whole miniature models through the kernels."""

import pytest
import torch

from tests.support.miniatures import (
    MEAN,
    PVT,
    STD,
    relative_error,
    small_epvt,
    small_swin,
    torch_logits,
)
from vitforge.calibration.quantised import serialise_layers
from vitforge.calibration.scales import Calibration
from vitforge.data.probes import make_probes
from vitforge.engines.fused.gpu.network import load_network
from vitforge.engines.fused.gpu.tuning import agreeing_tilings
from vitforge.engines.fused.quantising import with_quantised_layers
from vitforge.errors import UnsupportedError
from vitforge.export.program import write_program
from vitforge.models.pixels import folded

pytestmark = pytest.mark.kernels

MODELS = {
    "swin, narrow to wide": lambda: small_swin(
        (36, 60), width=96, depths=(2, 1, 1), heads=(3, 6, 12)
    ),
    "swin, window 12": lambda: small_swin((52, 48), window=12, depths=(2, 1)),
    "swin, padded first": lambda: small_swin((34, 37), windowing="detection", depths=(2, 2)),
    "epvt": lambda: small_epvt((36, 44), depths=(1, 1)),
    "epvt, ablated": lambda: small_epvt((32, 32), depths=(1, 1), sif_conv=False, cffn_conv=False),
    "pvt": lambda: small_epvt((36, 44), reduction="conv", reduction_ratios=(2, 1), **PVT),
    "pvt, pooled": lambda: small_epvt((32, 32), depths=(1, 1), relu_before_conv=True, **PVT),
}


def error_of(model, device, layers=None, precision=None):
    size, launches = model.config.size, []
    images = make_probes(size, 2)
    program = write_program(folded(model, MEAN, STD))
    if layers:
        scales = serialise_layers(layers, precision)
        program = with_quantised_layers(program, scales, layers, keep_floats=True)
    network = load_network(program, device)
    logits = network(
        lambda x: (launches.append(x), x.run(x.tilings[0])), torch.from_numpy(images).to(device)
    )
    return relative_error(logits.cpu().numpy(), torch_logits(model, images)), launches


@pytest.mark.parametrize("name", MODELS)
def test_fp16_matches_pytorch(name, device):
    assert error_of(MODELS[name](), device)[0] < 3e-3


def error_in_8_bits(family, precision, device, images):
    """As `error_of`, for a model wide enough to use 8 bits, calibrated on that many images."""
    if precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    if family == "swin":
        model = small_swin((32, 32), width=160, depths=(1, 1), heads=(5, 10))
    else:
        model = small_epvt((32, 32), widths=(16, 256), depths=(1, 1), expansions=(2, 2))
    calibration = Calibration(
        folded(model, MEAN, STD), model.head_name, make_probes((32, 32), images, 1)
    )
    return error_of(model, device, calibration.scales(precision, 1.0).layers, precision)


@pytest.mark.parametrize(
    ("precision", "stored_as", "limit"), [("int8", "int8", 0.02), ("fp8", "float8", 0.08)]
)
@pytest.mark.parametrize("family", ["swin", "epvt"])
def test_wide_layers_run_in_8_bits(family, precision, stored_as, limit, device):
    error, launches = error_in_8_bits(family, precision, device, images=12)
    assert error < limit
    assert sum(x.name == "linear" and stored_as in x.variant for x in launches) == 5


def test_narrow_swin_block_is_two_kernels(device):
    names = [
        launch.name for launch in error_of(small_swin((32, 32), depths=(2,), heads=(1,)), device)[1]
    ]
    assert names == ["stem", *["window_block", "mlp"] * 2, "transform_rows"]


def test_unsupported_shape_is_an_error(device):
    with pytest.raises(UnsupportedError, match="not 640"):
        error_of(
            small_epvt(widths=(16, 640), depths=(1, 1), heads=(1, 10), expansions=(1, 1)), device
        )


@pytest.mark.parametrize(("family", "precision"), [("swin", "int8"), ("epvt", "fp8")])
def test_tuning_finds_that_every_tiling_agrees(family, precision, device, caplog):
    """Its tolerances must not cost a sound tiling. On a GPU, this finds those that miscompile."""
    _, launches = error_in_8_bits(family, precision, device, images=4)
    for launch in {(x.name, *(y.dtype for y in x.outputs)): x for x in launches}.values():
        assert len(agreeing_tilings(launch)) > 1
    assert "is wrong" not in caplog.text
