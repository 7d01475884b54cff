"""Trainable Swin, EPVT and PVTv2, and the loading of their weights."""

from vitforge.models.catalogue import CATALOGUE, create_model
from vitforge.models.epvt.config import EpvtConfig
from vitforge.models.epvt.model import Epvt
from vitforge.models.loading.checkpoints import save_checkpoint
from vitforge.models.swin.config import SwinConfig
from vitforge.models.swin.model import Swin
from vitforge.models.timm_registry import register_with_timm

__all__ = [
    "CATALOGUE",
    "Epvt",
    "EpvtConfig",
    "Swin",
    "SwinConfig",
    "create_model",
    "register_with_timm",
    "save_checkpoint",
]
