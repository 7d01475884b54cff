"""Swin and EPVT image models to verified, fast engines for the CPU and TensorRT.

`deploy` makes a bundle, and `pack` a small copy of it for production. `load`, `predict` and `serve`
run either. `vitforge.pipeline` has each stage on its own.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitforge.data.preprocess import Preprocess
    from vitforge.pipeline.deploy import deploy
    from vitforge.pipeline.pack import pack
    from vitforge.runtime.classifier import Classifier, load
    from vitforge.service.offline.job import predict
    from vitforge.service.online.server import serve
    from vitforge.tasks.results import Prediction

__version__ = "0.2.0"
__all__ = ["Classifier", "Prediction", "Preprocess", "deploy", "load", "pack", "predict", "serve"]

_MODULES = {
    "Preprocess": "data.preprocess",
    "deploy": "pipeline",
    "pack": "pipeline",
    "predict": "service.offline.job",
    "serve": "service.online.server",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that each command pays only for what it runs."""
    if name not in __all__:
        raise AttributeError(f"module 'vitforge' has no attribute {name!r}")
    return resolve_name(f"vitforge.{_MODULES.get(name, 'runtime.classifier')}:{name}")
