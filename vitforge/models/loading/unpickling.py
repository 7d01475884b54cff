"""Read torch's pickle files without running anything in them.

Trainers store configs, loggers and optimisers beside the weights. torch's own safe mode refuses
such files; here tensors and plain containers are rebuilt, and every other object becomes an Inert.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_REBUILT: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): torch.Size,
    ("torch._utils", "_rebuild_tensor"): torch._utils._rebuild_tensor,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
}


class Inert(dict[Any, Any]):
    """What is left of an object: its items and attributes, as plain data."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *_: Any) -> "Inert":
        return Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # enums and the like serve as keys

    def append(self, _: Any) -> None:
        """Lists' and sets' subclasses are filled through these."""

    extend = add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Fresh objects, since a pickle may set attributes on whatever it is handed.
        if (module, name) in _REBUILT:
            return partial(_call, (module, name))
        return type("Inert", (Inert,), {})


def _call(key: tuple[str, str], *arguments: Any) -> Any:
    return _REBUILT[key](*arguments)


def load_inertly(path: Path) -> Any:
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"
    # torch.load would hand these to the TorchScript loader, which runs their code.
    if is_archive and "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():
        raise ValueError("it is a TorchScript program; save the state_dict() instead")
    module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)
