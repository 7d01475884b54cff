"""A user's choice of precision, backend and device, and the backends that fit it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vitforge.bundle import Target
from vitforge.engines.backend import Backend
from vitforge.engines.table import BACKEND_NAMES, BACKENDS
from vitforge.errors import InputError, UnavailableError
from vitforge.precisions import PRECISIONS


@dataclass(frozen=True)
class Request:
    """What the user asked for. None leaves that part open."""

    precision: str | None = None
    backend: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("precision", PRECISIONS), ("backend", BACKEND_NAMES)):
            if getattr(self, name) not in (None, *allowed):
                raise InputError(
                    f"{getattr(self, name)!r} is not a {name}. Use one of {', '.join(allowed)}."
                )
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,4})?", self.device):
            raise InputError(f"{self.device!r} is not a device. Use cpu, cuda or cuda:N.")
        if not self.backends():
            offered = "; ".join(
                f"{b.name} on {b.device}: {', '.join(b.precisions)}" for b in BACKENDS
            )
            raise InputError(f"There is no such engine as {self}. There are {offered}.")

    @classmethod
    def for_each_device(
        cls, precision: str | None, backend: str | None, devices: str | None
    ) -> list["Request"]:
        """`devices` may list GPUs, as `cuda:0,1` or `cuda:0,cuda:1`."""
        if not re.fullmatch(r"cuda:\d+(, ?(cuda:)?\d+)+", devices or ""):
            return [cls(precision, backend, devices)]
        indices = dict.fromkeys(map(int, re.findall(r"\d+", devices or "")))
        return [cls(precision, backend, f"cuda:{index}") for index in indices]

    @property
    def gpu_index(self) -> int:
        return int((self.device or "").partition(":")[2] or 0)

    def backends(self) -> list[Backend]:
        """The table's entries that fit, whether or not they can run on this machine."""
        return [
            backend
            for backend in BACKENDS
            if self.backend in (None, backend.name)
            and (self.device or backend.device).startswith(backend.device)
            and self.precision in (None, *backend.precisions)
        ]

    def __str__(self) -> str:
        parts = (self.precision, self.backend, self.device and f"on {self.device}")
        return " ".join(filter(None, parts))


def survey(backends: Iterable[Backend], gpu_index: int) -> dict[Backend, Target | UnavailableError]:
    """For each backend, its target on this machine or the reason that it cannot run."""
    found: dict[Backend, Target | UnavailableError] = {}
    for backend in backends:
        try:
            found[backend] = backend.probe(gpu_index)
        except UnavailableError as error:
            found[backend] = error
    return found
