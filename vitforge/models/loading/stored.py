"""Build a model from a checkpoint's tensors, where there is no module to check it against."""

import logging

from vitforge.errors import InputError
from vitforge.models.base import Model, ModelConfig
from vitforge.models.heads.splitting import Split
from vitforge.models.loading import weights
from vitforge.models.loading.accounting import account_for, unused_tensors, without_records
from vitforge.models.loading.layouts import Translation
from vitforge.models.loading.linear_heads import with_linear_head
from vitforge.models.loading.meaning import is_linear_head
from vitforge.models.loading.metadata import Metadata
from vitforge.models.loading.user_script import HOW_TO
from vitforge.models.stem import stem_channels, with_three_channels
from vitforge.names import OUTPUT

log = logging.getLogger(__name__)


def from_weights(found: Translation, config: ModelConfig, metadata: Metadata, output: str) -> Split:
    if output == OUTPUT:
        unused = unused_tensors(found, weights.names_held(found.tensors, config))
        width = weights.embedding_width(config)
        stored, found = found, with_linear_head(found, without_records(unused, found.prefix), width)
        if found is not stored:
            log.info(
                "Taking %s for a head that reads the backbone's mean-pooled features.",
                found.stored_names[f"{found.family.model.head_name}.weight"],
            )
    used = weights.names_held(found.tensors, config)
    account_for(found, used, output)
    tensors = {name: tensor for name, tensor in found.tensors.items() if name in used}
    model = weights.fill(with_three_channels(tensors), config)
    if metadata.takes_bgr:
        model.swap_red_and_blue_()
    _require_output(model, metadata, output)
    return Split(model, stem_channels(tensors) or 3)


def _require_output(model: Model, metadata: Metadata, output: str) -> None:
    """Refuse an output that these weights do not have, or that would mean something else."""
    if output == "pyramid":
        if 0 < len(metadata.out_indices) < len(model.config.depths):
            log.warning(
                "The backbone's out_indices are %s, but the pyramid has every stage's map. "
                "Pick yours by their strides.",
                list(metadata.out_indices),
            )
        return
    if not model.has_embedding:
        raise InputError(
            "These weights are a backbone for feature maps, with no trained final norm "
            "(norm.weight) to pool after. Use --output pyramid."
        )
    if metadata.pooling:
        raise InputError(
            f"The model's head pools by {metadata.pooling!r}, which needs the model's code. "
            f"--output pyramid gives the maps before the pooling. {HOW_TO}"
        )
    if output != OUTPUT:
        return
    if not is_linear_head(metadata):
        raise InputError(
            f"The model has a {metadata.head} head, which needs the model's code. "
            f"--output embedding gives what the head reads. {HOW_TO}"
        )
    if not model.num_classes:
        raise InputError(
            f"The head ({model.head_name}.weight) is missing, so there are no logits. "
            "For a backbone, use --output embedding or --output pyramid."
        )
