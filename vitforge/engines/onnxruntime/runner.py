"""Run an ONNX graph in ONNX Runtime, on the CPU or on CUDA."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.runner import Batch
from vitforge.engines.streams import Session, StreamRunner
from vitforge.errors import EngineError, UnavailableError
from vitforge.names import INPUT
from vitforge.outputs import Outputs, join_batches

CUDA_PROVIDER = "CUDAExecutionProvider"


def load_onnxruntime(device: str = "cpu") -> Any:
    kind = device.replace("cuda", "gpu")
    remedy = host.install_extra(kind, f"runtime-{kind}")
    ort = host.require("onnxruntime", "The onnxruntime backend", remedy)
    # The variable comes too late for a program that has imported onnxruntime itself.
    ort.disable_telemetry_events()
    if device == "cuda" and CUDA_PROVIDER not in ort.get_available_providers():
        raise UnavailableError(
            "The installed onnxruntime is the CPU build, and it and onnxruntime-gpu overwrite each "
            f"other. Run `pip uninstall onnxruntime`. {remedy}"
        )
    return ort


def open_session(
    graph: bytes, threads: int, *, as_written: bool = False, provider: Any = "CPUExecutionProvider"
) -> Any:
    """`as_written` turns off every rewrite, so that Q/DQ pairs run as the arithmetic they state."""
    ort = load_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Idle workers would otherwise spin after a run, on the cores that decode the next batch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Our graphs have no side files. One that names some must not find them in the working folder.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with _explained("load"):
        # enable_fallback=0: by default a failing GPU session quietly becomes a CPU one.
        return ort.InferenceSession(graph, options, providers=[provider], enable_fallback=0)


def run_session(session: Any, images: Pixels) -> Outputs:
    return run_inputs(session, {INPUT: images})


def run_inputs(session: Any, inputs: dict[str, Any]) -> Outputs:
    """The graph is given those of `inputs` that it takes."""
    inputs = {each.name: inputs[each.name] for each in session.get_inputs()}
    with _explained("run"):
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


def open_on_cpu(graph: bytes, model: ModelSpec, *, as_written: bool = False) -> StreamRunner:
    def session(threads: int) -> Session:
        return partial(run_session, open_session(graph, threads, as_written=as_written))

    return StreamRunner(session, model)


class CudaRunner:
    """Runs a graph on the CUDA provider. It owns `gpu`, and closes it."""

    def __init__(self, graph: bytes, gpu: Gpu, model: ModelSpec) -> None:
        self._ort, self._gpu, self._step = load_onnxruntime("cuda"), gpu, model.max_batch
        self._model, self._turn = model, threading.Lock()
        self._ort.preload_dlls()  # finds CUDA and cuDNN where pip put them
        try:
            with gpu.current():
                self._stream = gpu.stream()
                self._stopwatch = gpu.stopwatch(self._stream)
                options = {
                    "device_id": str(gpu.index),
                    "use_tf32": "0",
                    "user_compute_stream": str(self._stream),
                    # The default searches afresh for every batch size, which stalls a request.
                    "cudnn_conv_algo_search": "HEURISTIC",
                }
                self._session = open_session(graph, 1, provider=(CUDA_PROVIDER, options))
            if CUDA_PROVIDER not in self._session.get_providers():
                raise EngineError(
                    "ONNX Runtime could not start its CUDA provider, and would have run on the "
                    "CPU. Install the CUDA and cuDNN versions that its message above names."
                )
        except BaseException:
            self.close()
            raise

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        chunks = (batch[start : start + self._step] for start in range(0, len(batch), self._step))
        with self._turn, self._gpu.current():
            if isinstance(batch, DeviceArray):
                self._gpu.await_array(batch)
            return join_batches(self._run_chunk(chunk) for chunk in chunks)

    @contextmanager
    def engine_timer(self, batch: Pixels) -> Iterator[Callable[[], float]]:
        with self._turn, self._gpu.current(), _explained("run"):
            images = self._ort.OrtValue.ortvalue_from_numpy(batch, "cuda", self._gpu.index)
            binding = self._bind(images.data_ptr(), batch.shape)
            yield partial(self._stopwatch, partial(self._session.run_with_iobinding, binding))

    def close(self) -> None:
        with self._turn:
            self._session = None
            self._gpu.close()

    def _run_chunk(self, chunk: Batch) -> Outputs:
        if not isinstance(chunk, DeviceArray):
            return run_session(self._session, chunk)
        with _explained("run"):
            binding = self._bind(chunk.pointer, chunk.shape)
            self._session.run_with_iobinding(binding)
            self._gpu.synchronise(self._stream)
            return dict(zip(self._model.output_shapes, binding.copy_outputs_to_cpu(), strict=True))

    def _bind(self, pointer: int, shape: tuple[int, ...]) -> Any:
        binding = self._session.io_binding()
        binding.bind_input(
            INPUT, "cuda", self._gpu.index, self._model.input_dtype.type, shape, pointer
        )
        for name in self._model.output_shapes:
            binding.bind_output(name, "cuda", self._gpu.index)
        return binding


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's error classes share no narrower base
        raise EngineError(f"ONNX Runtime could not {action} the graph: {error}") from error
