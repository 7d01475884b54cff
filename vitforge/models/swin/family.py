"""This family's entry in the catalogue."""

from vitforge.models.family import Family
from vitforge.models.swin.config import from_tensors
from vitforge.models.swin.layouts import LAYOUTS
from vitforge.models.swin.model import Swin
from vitforge.models.swin.variants import VARIANTS
from vitforge.models.swin.walk import walk

SWIN = Family(Swin, VARIANTS, LAYOUTS, walk, from_tensors)
