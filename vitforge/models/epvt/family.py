"""This family's entry in the catalogue."""

from vitforge.models.epvt.layouts import LAYOUTS
from vitforge.models.epvt.model import Epvt
from vitforge.models.epvt.variants import VARIANTS
from vitforge.models.epvt.walk import walk
from vitforge.models.family import Family

EPVT = Family(Epvt, VARIANTS, LAYOUTS, walk)
