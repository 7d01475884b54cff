"""A stand-in for a GPU and for TensorRT, to test our own logic. It shows nothing about either.

Device memory is host memory, and an "engine" is its ONNX graph. It is strict where the real ones
are: work on a stream is put off until someone waits for it, a call needs a current context, and a
graph needs a warmed-up execution context whose shape then stays.
"""

import contextlib
import ctypes
import itertools
import sys
import threading
import time
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import tensorrt_rtx
from cuda.bindings import driver as real_driver

from tests.support.runtime_cache import RuntimeConfig
from vitforge.engines.onnxruntime.runner import open_session

OK = real_driver.CUresult.CUDA_SUCCESS
PRIMARY_CONTEXT = 77
_NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")


def memory_at(address, shape, dtype=np.uint8):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)


class Driver:
    def __init__(self, name="Stand-in GPU"):
        self.name, self.calls = name, []
        self.memory, self.streams, self.capturing, self.graphs, self.times = {}, {1: []}, {}, {}, {}
        self.owner, self.capability = PRIMARY_CONTEXT, (9, 0)
        self._handles, self._thread = itertools.count(1000), threading.local()
        self._signatures_checked = set()
        # The GPU that holds an address, if not the first; and the error that a call always gives.
        self.ordinals, self.refusals, self.is_poisoned = {}, {}, False

    def __getattr__(self, name):
        real = getattr(real_driver, name)
        if name.startswith("CU"):
            return real

        def call(*arguments):
            self._check_signature(real, arguments)
            if name in self.refusals:
                return getattr(real_driver.CUresult, self.refusals[name]), None
            if not name.startswith(_NEEDS_NO_CONTEXT):
                self.require_context()
                if self.is_poisoned and name != "cuCtxPopCurrent":
                    return real_driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, None
            self.calls.append(name)
            return OK, getattr(type(self), f"_{name}", Driver._new_handle)(self, *arguments)

        return call

    def _check_signature(self, real, arguments):
        """With no driver, cuda-bindings still converts the arguments before it fails."""
        if real.__name__ not in self._signatures_checked:
            self._signatures_checked.add(real.__name__)
            try:
                real_driver.cuDriverGetVersion()
            except RuntimeError:
                with contextlib.suppress(RuntimeError):
                    real(*arguments)

    def require_context(self):
        assert getattr(self._thread, "depth", 0) > 0, "no CUDA context is current in this thread"

    def enqueue(self, stream, work):
        self.capturing.get(stream, self.streams[stream]).append(work)

    def _new_handle(self, *_):
        return next(self._handles)

    def _cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return PRIMARY_CONTEXT

    def _cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread.depth -= 1

    def _cuMemAlloc(self, size, *flags):
        block = np.full(size + 256, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = block
        return address

    def _cuMemFree(self, address):
        del self.memory[address]

    _cuMemHostAlloc, _cuMemFreeHost = _cuMemAlloc, _cuMemFree

    def _cuStreamCreate(self, flags):
        self.streams[stream := self._new_handle()] = []
        return stream

    def _cuStreamSynchronize(self, stream):
        while self.streams[stream]:
            self.streams[stream].pop(0)()

    def _cuMemcpyHtoDAsync(self, to, source, size, stream):
        self.enqueue(stream, lambda: ctypes.memmove(to, source, size))

    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync = _cuMemcpyHtoDAsync

    def _cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream] = []

    def _cuStreamEndCapture(self, stream):
        self.graphs[graph := self._new_handle()] = self.capturing.pop(stream)
        return graph

    def _cuGraphInstantiate(self, graph, flags):
        return graph

    def _cuGraphLaunch(self, graph, stream):
        self.streams[stream].extend(self.graphs[graph])

    def _cuEventRecord(self, event, stream):
        self.times[event] = stream
        self.enqueue(stream, lambda: self.times.update({event: time.perf_counter()}))

    def _cuEventSynchronize(self, event):
        self._cuStreamSynchronize(self.times[event])

    def _cuEventElapsedTime(self, start, stop):
        return 1000 * (self.times[stop] - self.times[start])

    def _cuPointerGetAttribute(self, attribute, pointer):
        return self.owner if attribute.name.endswith("CONTEXT") else self.ordinals.get(pointer, 0)


class Context:
    def __init__(self, driver, session, has_memory, spoil):
        self._driver, self._session, self._spoil = driver, session, spoil
        self._has_memory, self._addresses = has_memory, {}
        self._shape = self._warm_shape = None

    def set_device_memory(self, memory, size):
        self._has_memory = True

    def set_input_shape(self, name, shape):
        self._shape = shape
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def execute_async_v3(self, stream):
        self._driver.require_context()
        assert self._has_memory
        assert stream not in self._driver.capturing or self._warm_shape == self._shape
        shape, addresses = self._shape, dict(self._addresses)
        self._warm_shape = shape

        def infer():
            assert self._shape == shape, "the context was reshaped under queued or captured work"
            (source,), outputs = self._session.get_inputs(), self._session.get_outputs()
            dtype = np.uint8 if "uint8" in source.type else np.float32
            results = self._session.run(
                None, {"images": memory_at(addresses["images"], shape, dtype)}
            )
            for output, result in zip(outputs, results, strict=True):
                memory_at(addresses[output.name], result.shape, np.float32)[:] = self._spoil(result)

        self._driver.enqueue(stream, infer)
        return True


def tensorrt(driver, name="tensorrt", version="10.8.0.43"):
    """A module with TensorRT's names. Set its `spoil` to make every engine answer wrongly."""
    trt = ModuleType(name)
    vars(trt).update({k: v for k, v in vars(tensorrt_rtx).items() if not k.startswith("__")})
    trt.__spec__ = ModuleSpec(name, None)
    trt.__version__, trt.spoil, trt.caches_read = version, lambda logits: logits, []

    def deserialise(plan):
        driver.require_context()
        session = open_session(plan[: plan.rindex(b"|")], 1, as_written=True)
        user_managed = tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        return SimpleNamespace(
            device_memory_size_v2=1024,
            create_runtime_config=RuntimeConfig,
            create_execution_context=lambda how: Context(
                driver, session, how is not user_managed, lambda logits: trt.spoil(logits)
            ),
        )

    def create_timing_cache(data):
        trt.caches_read.append(data)
        return SimpleNamespace(serialize=lambda: data + b"+")

    config = SimpleNamespace(
        clear_flag=lambda flag: None,
        add_optimization_profile=lambda profile: 0,
        create_timing_cache=create_timing_cache,
        set_timing_cache=lambda cache, ignore_mismatch: True,
    )
    trt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialise)
    trt.OnnxParser = lambda network, logger: SimpleNamespace(parse=lambda g: not network.append(g))
    trt.Builder = lambda logger: SimpleNamespace(
        create_network=lambda flags: [],
        create_builder_config=lambda: config,
        create_optimization_profile=lambda: SimpleNamespace(set_shape=lambda *shapes: None),
        build_serialized_network=lambda network, _: network[0] + f"|{trt.__version__}".encode(),
    )
    return trt


class TorchGpu:
    """The fused backend's view of the stand-in: kernels run in Triton's interpreter."""

    def __init__(self, driver, index, stream):
        import torch  # not above: it would slow the start of each process that has no use for it

        self.device, self.current, self._tensor = (
            torch.device("cpu"),
            torch.no_grad,
            torch.from_numpy,
        )
        self._driver, self._stream, self._clock = driver, stream, itertools.count(0, -1)

    def view(self, pointer, shape, dtype):
        return self._tensor(memory_at(pointer, shape, dtype))

    def capture(self, work):
        return lambda: self._driver.enqueue(self._stream, work)

    def release_cache(self):
        pass

    def seconds_for(self, work):
        """Runs nothing, and finds each tiling faster than the one before."""
        return next(self._clock)


class OnDevice:
    """`pixels` as a device array whose contents are still queued on its producer's stream."""

    def __init__(self, driver, pixels, misalign=0, gpu_index=0):
        self.pointer = driver._cuMemAlloc(pixels.nbytes + misalign) + misalign
        driver.ordinals[self.pointer] = gpu_index
        stream = driver._cuStreamCreate(0)
        driver.enqueue(stream, lambda: np.copyto(memory_at(self.pointer, pixels.shape), pixels))
        self.__cuda_array_interface__ = {
            "shape": pixels.shape,
            "typestr": "|u1",
            "data": (self.pointer, False),
            "stream": stream,
            "version": 3,
        }


def install(patch, with_fused=True):
    """Put the stand-in GPU and TensorRT in place of any real ones, in this process."""
    driver = Driver()
    trt = tensorrt(driver)
    patch.setattr("vitforge.engines.cuda.driver.load_driver", lambda: driver)
    if with_fused:
        patch.setattr("vitforge.engines.fused.gpu.runner.TorchGpu", partial(TorchGpu, driver))
    patch.setitem(sys.modules, "tensorrt", trt)
    patch.setitem(sys.modules, "tensorrt_rtx", tensorrt(driver, "tensorrt_rtx", "1.7.1"))
    patch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    return SimpleNamespace(driver=driver, trt=trt, on_device=partial(OnDevice, driver))
