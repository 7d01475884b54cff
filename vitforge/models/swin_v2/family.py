"""This family's entry in the catalogue."""

from vitforge.models.family import Family
from vitforge.models.swin_v2.config import from_tensors
from vitforge.models.swin_v2.layouts import LAYOUTS, unsaved_tensors
from vitforge.models.swin_v2.model import SwinV2
from vitforge.models.swin_v2.variants import VARIANTS
from vitforge.models.swin_v2.walk import walk

SWIN_V2 = Family(SwinV2, VARIANTS, LAYOUTS, walk, from_tensors, unsaved_tensors)
