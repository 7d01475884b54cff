"""A convolution that is moved before its upsampling gives the same result with less arithmetic."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vitforge import graphs
from vitforge.engines.onnxruntime.runner import open_session, run_inputs
from vitforge.export.head_fp16 import head_to_fp16
from vitforge.export.upsampled_convs import convolve_before_upsampling

CHANNELS, FINE = 96, (14, 20)


class Fuse(nn.Module):
    """Enlarges its coarse map and convolves it, between `fine_parts` maps of the full size."""

    def __init__(self, fine_parts, resizing, **conv):
        super().__init__()
        self.fine_parts, self.resizing = fine_parts, resizing
        self.conv = nn.Conv2d(CHANNELS * (1 + fine_parts), 6, **conv)

    def forward(self, fine, coarse):
        maps = [fine, fine.relu()][: self.fine_parts]
        maps.insert(1, F.interpolate(coarse, **self.resizing))
        return self.conv(torch.cat(maps, 1)).tanh()


def rewritten(module, coarse_size, then=lambda graph: graph):
    """The new graph's operators, and its error against the module at another batch size."""
    torch.manual_seed(0)
    maps = {
        "fine": torch.randn(3, CHANNELS, *FINE),
        "coarse": torch.randn(3, CHANNELS, *coarse_size),
    }
    batch = {0: torch.export.Dim("batch")}
    program = torch.onnx.export(
        module.eval(),
        tuple(x[:2] for x in maps.values()),
        dynamic_shapes=(batch, {0: torch.export.Dim.DYNAMIC}),
        opset_version=graphs.OPSET,
        verbose=False,
    )
    graph = ir.from_proto(program.model_proto)
    session = open_session(graphs.serialise(then(convolve_before_upsampling(graph))), 1)
    (found,) = run_inputs(session, {name: x.numpy() for name, x in maps.items()}).values()
    wanted = module(**maps).detach().numpy()
    return [node.op_type for node in graph.graph], np.abs(found - wanted).max()


BILINEAR, SAME = {"size": FINE, "mode": "bilinear"}, {"kernel_size": 3, "padding": 1}


@pytest.mark.parametrize(
    ("fine_parts", "coarse_size", "resizing", "conv"),
    [
        (1, (4, 5), BILINEAR, SAME),
        (2, (3, 7), BILINEAR | {"align_corners": True}, {"kernel_size": (1, 5), "padding": (0, 2)}),
        (0, (7, 5), {"scale_factor": (2, 4)}, {"kernel_size": 3, "padding": 2, "dilation": 2}),
        (0, (1, 1), {"size": FINE, "mode": "bicubic"}, SAME | {"bias": False}),
    ],
)
def test_the_result_is_the_same_with_no_resize(fine_parts, coarse_size, resizing, conv):
    operators, error = rewritten(Fuse(fine_parts, resizing, **conv), coarse_size)
    assert "Resize" not in operators
    assert error < 1e-5


def test_it_can_then_be_typed_fp16():
    operators, error = rewritten(Fuse(1, BILINEAR, **SAME), (4, 5), head_to_fp16)
    assert "Cast" in operators and 1e-5 < error < 1e-2


@pytest.mark.parametrize(
    ("coarse_size", "conv"),
    [((13, 19), SAME), ((4, 5), SAME | {"stride": 2}), ((4, 5), SAME | {"groups": 2})],
    ids=["no saving", "strided", "grouped"],
)
def test_other_convolutions_are_left_alone(coarse_size, conv):
    operators, error = rewritten(Fuse(1, BILINEAR, **conv), coarse_size)
    assert "Resize" in operators
    assert error < 1e-5
