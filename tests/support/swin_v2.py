"""Small Swin V2 models, with scales as large as training makes them."""

import math

import torch

from tests.support.miniatures import CLASSES, scramble
from vitforge.models import SwinV2, SwinV2Config


@torch.no_grad()
def sharpened(model, seed=0):
    """Scrambled, with scales from 3 to 20, but for one head of one block that is past the clamp."""
    random = torch.Generator().manual_seed(seed)
    scales = [w for name, w in scramble(model, seed).named_parameters() if "logit_scale" in name]
    for scale in scales:
        scale.uniform_(math.log(3), math.log(20), generator=random)
    scales[1][0] = math.log(150)  # this block is shifted, so its mask counts
    return model


def small_swin_v2(size=(64, 64), seed=0, **changes):
    fields = {"width": 32, "depths": (2, 2), "heads": (2, 4), "num_classes": CLASSES} | changes
    return sharpened(SwinV2(SwinV2Config(size=size, **fields)), seed)
