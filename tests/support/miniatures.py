"""Small models and image folders. Every weight is random: default values hide permutations."""

import numpy as np
import onnx
import torch
from PIL import Image

from vitforge import graphs
from vitforge.data.probes import make_probes
from vitforge.engines.onnxruntime.runner import open_session, run_session
from vitforge.export.tracing import trace
from vitforge.models import Epvt, EpvtConfig, Swin, SwinConfig
from vitforge.models.pixels import PixelModel, folded

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZE = (56, 56)
CLASSES = 10
# What makes an EPVT a PVTv2.
PVT = {"lpm": False, "sif_conv": False, "attention_norm": "before", "activation": "gelu"}
AWKWARD_NAMES = [f'=<img src=x onerror=alert({n})> "é", {n}' for n in range(CLASSES)]


@torch.no_grad()
def scramble(model, seed=0):
    random = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        if "bias_table" in name:
            weight.copy_(noise)
        elif weight.ndim > 1:
            weight.copy_(noise / weight[0].numel() ** 0.5)
        else:
            weight.copy_(0.2 * noise + name.endswith("weight"))
    return model.eval()


def with_recipe(model):
    """State timm's recipe on the module, as a training script's settings would."""
    model.hparams = {"crop_pct": 0.9, "interpolation": "bicubic", "mean": MEAN, "std": STD}
    return model


def small_swin(size=SIZE, seed=0, **changes):
    fields = {"width": 32, "depths": (2, 2), "heads": (2, 4), "num_classes": CLASSES} | changes
    return with_recipe(scramble(Swin(SwinConfig(size=size, **fields)), seed))


def small_epvt(size=SIZE, seed=0, **changes):
    fields = {"widths": (16, 32), "depths": (1, 2), "heads": (1, 2), "num_classes": CLASSES}
    return with_recipe(scramble(Epvt(EpvtConfig(size=size, **fields | changes)), seed))


FAMILIES = {"swin": small_swin, "epvt": small_epvt}


def torch_logits(model, images):
    with torch.no_grad():
        result = PixelModel(model, MEAN, STD).eval()(torch.from_numpy(images.copy()))
    return getattr(result, "logits", result).numpy()


def traced(model):
    example = torch.zeros((1, *model.config.size, 3), dtype=torch.uint8)
    return trace(folded(model, MEAN, STD), example)


def onnx_logits(graph, images, as_written=False):
    data = graph if isinstance(graph, bytes) else graphs.serialise(graph)
    return run_session(open_session(data, 2, as_written=as_written), np.ascontiguousarray(images))[
        "logits"
    ]


def metadata_in(file):
    return {entry.key: entry.value for entry in onnx.load(file).metadata_props}


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def write_images(folder, count, seed=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(make_probes((64, 72), count, seed)):
        Image.fromarray(pixels).save(folder / f"{number:03}.png")
    return folder
