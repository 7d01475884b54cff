"""Tell which library wrote a checkpoint's metadata, and read it."""

from dataclasses import replace

from vitforge.errors import InputError
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.dense_models import backbone_config, has_own_head, is_semantic
from vitforge.models.loading.metadata.openmmlab import read_openmmlab
from vitforge.models.loading.metadata.record import Metadata, section
from vitforge.models.loading.metadata.scripts import read_microsoft, read_own_script
from vitforge.models.loading.metadata.timm import read_timm_config, read_timm_trainer
from vitforge.models.loading.metadata.transformers import read_transformers


def read_metadata(checkpoint: Checkpoint) -> Metadata:
    try:
        library, own = _read_library(checkpoint), read_own_script(checkpoint.trainer)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"The checkpoint's config is not as its library writes it ({error!r}). "
            "Mend it, or give the weights without it and state the preprocessing with options."
        ) from error
    return replace(
        library,
        recipe=own.recipe | library.recipe,
        class_names=own.class_names | library.class_names,
        head=library.head or own.head,
    )


def _read_library(checkpoint: Checkpoint) -> Metadata:
    config, trainer = checkpoint.config, checkpoint.trainer
    if has_own_head(config):
        return _read_dense_model(checkpoint)
    if "architecture" in config:  # transformers' TimmWrapper writes timm's fields too
        return read_timm_config(config, checkpoint.processor)
    if "model_type" in config:
        return read_transformers(config, checkpoint.processor)
    if isinstance(trainer.get("arch"), str):
        return read_timm_trainer(trainer["arch"], section(trainer, "args"))
    if meta := section(trainer, "meta"):
        return read_openmmlab(meta)
    return read_microsoft(section(trainer, "config"))


def _read_dense_model(checkpoint: Checkpoint) -> Metadata:
    """Its backbone's config gives the architecture. The classes are its own."""
    config = checkpoint.config
    inner = backbone_config(config) | {"id2label": config.get("id2label")}
    metadata = _read_library(replace(checkpoint, config=inner))
    return replace(metadata, head="segmentation" if is_semantic(config) else None)
