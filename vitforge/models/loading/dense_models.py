"""transformers' segmentation and detection models, whose heads only that library can build."""

from typing import Any

from torch import nn

from vitforge import host
from vitforge.errors import InputError


def has_own_head(config: dict[str, Any]) -> bool:
    """Whether this is the config of a larger model with a backbone inside it."""
    is_nested = config.get("backbone_config") or config.get("backbone")
    return bool(is_nested) and config.get("model_type") not in (None, "timm_backbone")


def backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    """As transformers' or timm's config.json would hold the backbone alone."""
    nested = config.get("backbone_config") or config
    return {"architecture": nested["backbone"]} if nested.get("backbone") else dict(nested)


def is_semantic(config: dict[str, Any]) -> bool:
    return any("SemanticSegmentation" in name for name in config.get("architectures") or ())


def build_module(origin: str, config: dict[str, Any]) -> nn.Module:
    """Only transformers' own classes are built. Code that came with the model is never run."""
    library = host.require(
        "transformers", f"A {config['model_type']} model", "Run `pip install transformers`."
    )
    name = (config.get("architectures") or [""])[0]
    kind: Any = getattr(library, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
        raise InputError(
            f"{origin}'s config.json names the architecture {name!r}, which is not one of "
            "transformers' own. Load it in a script, and give `script.py:function` as MODEL."
        )
    try:
        # By default, transformers would swap some layers for compiled code from the Hub.
        module, report = kind.from_pretrained(  # type: ignore[attr-defined]
            origin, output_loading_info=True, trust_remote_code=False, use_kernels=False
        )
    except Exception as error:  # the library's errors share no narrower base
        raise InputError(
            f"transformers cannot load {origin} ({type(error).__name__}: {error}). "
            "Mend the folder, or save the model again."
        ) from error
    # SwinBackbone has a last norm that it never applies, and that older checkpoints lack.
    if missing := sorted(key for key in report["missing_keys"] if ".swin.layernorm." not in key):
        raise InputError(
            f"{origin} lacks {missing[0]}, which transformers would fill with random numbers. "
            "Save the whole model again."
        )
    return module
