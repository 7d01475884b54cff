"""CUDA memory, streams, events and graphs, through the driver API of cuda-bindings.

Everything lives in the device's primary context, which TensorRT, torch, CuPy and
`pycuda.autoprimaryctx` share. A context is current per thread, so every use is inside `current()`.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vitforge import host
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.errors import EngineError, GpuSetupError, InputError, UnavailableError


def load_driver() -> Any:
    return host.require("cuda.bindings.driver", "A GPU", host.install_extra("gpu", "runtime-gpu"))


class Gpu:
    """One GPU, and all that was allocated on it through this object, until `close`."""

    def __init__(self, index: int, driver: Any = None) -> None:
        self.index, self._driver = index, driver or load_driver()
        try:
            self._call("cuInit", 0)
            self._device = self._call("cuDeviceGet", index)
        except (EngineError, RuntimeError, OSError) as error:  # the last two: no driver library
            raise (GpuSetupError if host.has_nvidia_gpu() else UnavailableError)(
                f"cuda:{index} cannot be used ({str(error).splitlines()[0]}). "
                "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu."
            ) from error
        name = self._call("cuDeviceGetName", 256, self._device)
        self.name: str = name.partition(b"\0")[0].decode()
        self._context: Any = None
        self._owned = ExitStack()

    @property
    def capability(self) -> tuple[int, int]:
        attribute = self._driver.CUdevice_attribute
        major, minor = (
            self._call("cuDeviceGetAttribute", which, self._device)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        return major, minor

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:
            self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def close(self) -> None:
        if self._context is not None:
            # A context that has faulted may refuse to become current, and frees nothing anyway.
            with suppress(EngineError), self.current():
                self._owned.close()
            self._driver.cuDevicePrimaryCtxRelease(self._device)
            self._context = None

    def allocate(self, size: int) -> int:
        return int(self._own("cuMemFree", self._call("cuMemAlloc", max(size, 1))))

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Page-locked host memory: the only kind that copies without blocking the caller."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(self._own("cuMemFreeHost", self._call("cuMemHostAlloc", size, 0)))
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        return memory.view(dtype).reshape(shape)

    def stream(self) -> int:
        flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(self._own("cuStreamDestroy", self._call("cuStreamCreate", flags)))

    def event(self) -> Any:
        return self._own("cuEventDestroy", self._call("cuEventCreate", 0))

    def upload(self, destination: int, source: NDArray[Any], stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", destination, source.ctypes.data, source.nbytes, stream)

    def download(self, destination: NDArray[Any], source: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", destination.ctypes.data, source, destination.nbytes, stream)

    def copy(self, destination: int, source: DeviceArray, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync", destination, source.pointer, source.nbytes, stream)

    def synchronise(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def to_host(self, array: DeviceArray) -> NDArray[Any]:
        self.await_array(array)
        self.download(copy := np.empty(array.shape, array.dtype), array.pointer, array.stream)
        self.synchronise(array.stream)
        return copy

    def to_device(self, array: NDArray[Any]) -> DeviceArray:
        """A copy of a contiguous array, which lasts until `close`."""
        pointer, stream = self.allocate(array.nbytes), self.stream()
        self.upload(pointer, array, stream)
        return DeviceArray(pointer, array.shape, array.dtype, stream, owner=array)

    def index_holding(self, array: DeviceArray) -> int:
        """The number of the GPU, this or another, whose memory `array` is in."""
        ordinal = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self._call("cuPointerGetAttribute", ordinal, array.pointer))

    def await_array(self, array: DeviceArray) -> None:
        """Check that `array` is addressable here, and wait for the work that fills it."""
        if (index := self.index_holding(array)) != self.index:
            raise InputError(
                f"The batch is on cuda:{index} and the engine on cuda:{self.index}. "
                f"Move the batch, or load the bundle with device='cuda:{index}'."
            )
        status, context = self._driver.cuPointerGetAttribute(
            self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, array.pointer
        )
        # Memory from a pool belongs to no context.
        if not int(status) and int(context) not in (0, int(self._context)):
            raise InputError(
                "The batch was allocated in a CUDA context of its own, which the engine cannot "
                "read. With PyCUDA, import pycuda.autoprimaryctx in place of pycuda.autoinit."
            )
        self.synchronise(array.stream)

    def capture(self, enqueue: Callable[[], None], stream: int) -> Callable[[], None]:
        """Record what `enqueue` puts on `stream` as a CUDA graph; return what replays it there."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", stream, mode)
        try:
            enqueue()
        finally:
            graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", stream))
        executable = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))
        return lambda: self._call("cuGraphLaunch", executable, stream)

    def stopwatch(self, stream: int) -> Callable[[Callable[[], None]], float]:
        """A function giving the device's seconds for whatever its argument puts on `stream`."""
        start, stop = self.event(), self.event()

        def seconds(enqueue: Callable[[], None]) -> float:
            self._call("cuEventRecord", start, stream)
            enqueue()
            self._call("cuEventRecord", stop, stream)
            self._call("cuEventSynchronize", stop)
            return self._call("cuEventElapsedTime", start, stop) / 1000

        return seconds

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.callback(getattr(self._driver, release), handle)
        return handle

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if int(status):
            raise EngineError(f"{function} failed on cuda:{self.index}: {status.name}")
        return results[0] if results else None
