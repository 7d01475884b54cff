"""Images that are already on a GPU, as PyCUDA, CuPy and torch describe them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vitforge.errors import InputError

# The CUDA array interface's number for the legacy default stream, and the driver's handle for it.
LEGACY_STREAM = 1


@dataclass(frozen=True)
class DeviceArray:
    """A dense array in someone else's device memory, ready once `stream` has caught up."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int
    owner: Any = field(compare=False, repr=False)  # kept so that the memory is not freed

    @classmethod
    def of(cls, array: Any) -> "DeviceArray":
        interface = array.__cuda_array_interface__
        shape = tuple(map(int, interface["shape"]))
        dtype = np.dtype(interface["typestr"])
        dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = zip(shape, interface.get("strides") or dense, dense, strict=True)
        if any(length > 1 and stride != wanted for length, stride, wanted in strides):
            raise InputError(
                f"A device batch must be C-contiguous, but its strides are {interface['strides']}. "
                "Pass a contiguous copy."
            )
        # torch names no stream at all, so an unnamed one is taken to be the default stream.
        stream = interface.get("stream") or LEGACY_STREAM
        return cls(int(interface["data"][0]), shape, dtype, stream, array)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        pointer = self.pointer + start * self.nbytes // len(self)
        return replace(self, pointer=pointer, shape=(stop - start, *self.shape[1:]))
