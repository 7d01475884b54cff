"""Account for the tensors that an export does not use, and for layers that have none.

A tensor may be left out only if it cannot change the output that was asked for.
"""

import logging
import re
from collections.abc import Collection, Iterable

from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.family import Tensors
from vitforge.models.loading.layouts import Translation
from vitforge.models.loading.user_script import HOW_TO

log = logging.getLogger(__name__)


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)


# Everything stored under one of these names is a trainer's own state.
_TRAINER_STATE = _words(
    r"opt|optim|optimi[sz]ers?|sched|schedulers?|amp|rng|random_?states?|callbacks|loops"
    r"|message_hub|saver|hyper_parameters|hparams|shadow_params|collected_params|history"
)
# So are these counters, scores and loss weights, unless they hold a layer.
_RECORD = _words(
    r"loss(es)?|criterion|metrics?|acc|accuracy|top_?[1-9k]|prec|f1|auc|auroc|scores?|confusion|epochs?"
    r"|steps?|iter|iteration|lr|decay|n_averaged|num_updates|initted|seed|class_weights?|classes"
)
# These may act on the answer, whatever else their names say: `score_scale` is no score.
_ACTS = _words(r"bias|scale|temperature|norm")
_LOSS = _words(r"loss|criterion")
_AFTER_BACKBONE = _words(r"heads?|neck|fpn|decoder|classifier|fc")


def unused_tensors(found: Translation, used: Collection[str]) -> Tensors:
    """All but those in `used`, by their stored names."""
    surplus = {found.stored_names.get(n, n): t for n, t in found.tensors.items() if n not in used}
    return surplus | found.outside


def without_records(tensors: Tensors, prefix: str) -> Tensors:
    """`tensors` without what only training uses. `prefix` leads the model's names."""
    return {n: t for n, t in tensors.items() if not _is_record(_own_part(n, prefix), t)}


def account_for(found: Translation, used: Collection[str], output: str) -> None:
    """Refuse a checkpoint that computes more than the model whose tensors are `used`."""
    _refuse_gaps(found, output)
    unused = unused_tensors(found, used)
    if any(name.startswith("map_norms.") for name in used):
        idle = [stored for name, stored in found.stored_names.items() if name.startswith("norm.")]
        if idle:
            log.info("Leaving out %s, which SwinBackbone never applies.", _listed(idle))
        unused = {name: tensor for name, tensor in unused.items() if name not in idle}
    acting = without_records(unused, found.prefix)
    if holders := dict.fromkeys(_part(n, found.prefix) for n in unused if n not in acting):
        log.info("Leaving out what only training uses: %s.", _listed(holders))
    unused = acting

    heads = []
    if output == "pyramid":
        # Anything unknown inside the backbone's own parts changes the maps.
        head = found.family.model.head_name.partition(".")[0]
        body = [found.stored_names.get(n, "") for n in used if not n.startswith(head)]
        parts = _later_parts(unused, found.prefix) - {_part(n, found.prefix) for n in body}
        heads = [name for name in unused if _part(name, found.prefix) in parts]
    if others := [name for name in unused if name not in heads]:
        raise InputError(
            f"The {found.family.name} model has no place for {_listed(others)}, and leaving "
            "tensors out could change its answers. Weights alone show a backbone and at most one "
            f"linear layer after it; anything more needs the model's code. {HOW_TO}"
        )
    if heads:
        log.warning("The pyramid is the backbone's alone. It leaves out %s.", _listed(heads))
    own_head = f"{found.family.model.head_name}.weight"
    if output != "logits" and own_head in found.stored_names:
        log.info("The %s leaves out the head, %s.", output, found.stored_names[own_head])


def _refuse_gaps(found: Translation, output: str) -> None:
    """A Sequential numbers its layers, and those with no tensors leave only a gap."""
    if re.search(r"(^|\.)[1-9]\d*\.", found.prefix):
        name = found.prefix.rstrip(".")
    elif found.head_position and output == "logits":
        name = found.stored_names[f"{found.family.model.head_name}.weight"]
        if found.head_position == 1:
            log.warning(
                "Taking the layer before %s, which has no weights, for a dropout. If it is an "
                "activation, give script.py:function as MODEL. --expect checks which it is.",
                name,
            )
            return
    else:
        return
    raise InputError(
        f"{name} is numbered as if layers came before it, and a state dict does not show whether "
        f"those are dropouts or change the answer, as an activation does. {HOW_TO}"
    )


def _own_part(name: str, prefix: str) -> str:
    """`name` without the containers that it shares with the model."""
    while not name.startswith(prefix):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return name.removeprefix(prefix)


def _part(name: str, prefix: str) -> str:
    """The module or container beside the model that holds the tensor `name`."""
    return _own_part(name, prefix).partition(".")[0]


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return name.endswith("weight") and tensor.ndim > 1


def _is_record(name: str, tensor: Tensor) -> bool:
    if _TRAINER_STATE.search(name):
        return True
    if _is_matrix(name, tensor) or (_ACTS.search(name) and not _LOSS.search(name)):
        return False
    return bool(_RECORD.search(name))


def _later_parts(unused: Tensors, prefix: str) -> set[str]:
    """The parts that come after the backbone.

    Their names say so, or they hold a linear layer that is too wide to be reading a pixel.
    """
    return {
        _part(name, prefix)
        for name, tensor in unused.items()
        if _AFTER_BACKBONE.search(_part(name, prefix))
        or (tensor.ndim == 2 and name.endswith("weight") and tensor.shape[1] > 4)
    }


def _listed(names: Iterable[str], limit: int = 12) -> str:
    every = list(names)
    more = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + more
