"""Trainable Swin, Swin V2, EPVT and PVTv2, and the loading of their weights."""

from vitforge.models.catalogue import CATALOGUE, create_model
from vitforge.models.epvt.config import EpvtConfig
from vitforge.models.epvt.model import Epvt
from vitforge.models.loading.checkpoints import save_checkpoint
from vitforge.models.swin.config import SwinConfig
from vitforge.models.swin.model import Swin
from vitforge.models.swin_v2.config import SwinV2Config
from vitforge.models.swin_v2.model import SwinV2
from vitforge.models.timm_registry import register_with_timm

__all__ = [
    "CATALOGUE",
    "Epvt",
    "EpvtConfig",
    "Swin",
    "SwinConfig",
    "SwinV2",
    "SwinV2Config",
    "create_model",
    "register_with_timm",
    "save_checkpoint",
]
