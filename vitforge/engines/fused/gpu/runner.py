"""Build and open fused GPU engines. An engine holds only tilings; the weights are the program's."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch

from vitforge.bundle import Artifact, Bundle
from vitforge.bundle.probes import probe_images
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.lanes import Buffers, LaneRunner, batch_buckets
from vitforge.engines.fused.gpu.compiling import compile_ahead
from vitforge.engines.fused.gpu.network import Network, load_network
from vitforge.engines.fused.gpu.torch_gpu import TorchGpu
from vitforge.engines.fused.gpu.tuning import Choices, chosen_tiling, replaying, tune
from vitforge.engines.fused.sources import program_for
from vitforge.errors import EngineError, VitforgeError
from vitforge.names import OUTPUT

FP8_CAPABILITY = (8, 9)


def build_engine(bundle: Bundle, graph: Artifact, gpu_index: int) -> bytes:
    with closing(Gpu(gpu_index)) as gpu, gpu.current(), _explained():
        if graph.precision == "fp8" and gpu.capability < FP8_CAPABILITY:
            raise EngineError(f"{gpu.name} has no FP8. It needs an Ada or Hopper GPU, or later.")
        here = TorchGpu(gpu_index, gpu.stream())
        with here.current():
            batch = probe_images(bundle, bundle.model.max_batch)
            network = network_of(bundle, str(graph.precision), here.device)
            images = torch.from_numpy(batch).to(here.device)
            batches = (images[:size] for size in batch_buckets(len(images)))
            compile_ahead(network, batches, lambda launch: launch.tilings)
            choices = tune(network, images, here.seconds_for)
        del network, images
        here.release_cache()
    # The graph's hash makes the engine's own change with the weights, so no verdict carries over.
    return json.dumps({"graph": graph.sha256, "tilings": choices}, indent=0).encode()


def open_engine(bundle: Bundle, engine: Artifact, gpu_index: int) -> LaneRunner:
    choices = json.loads(bundle.read(engine))["tilings"]
    networks: list[Network] = []

    def make_executor(buffers: Buffers) -> _Executor:
        with _explained():
            here = TorchGpu(gpu_index, buffers.stream)
            if not networks:  # lanes share the weights
                with here.current():
                    networks.append(network_of(bundle, str(engine.precision), here.device))
            return _Executor(here, networks[0], choices, buffers)

    return LaneRunner(Gpu(gpu_index), bundle.model, make_executor)


def network_of(bundle: Bundle, precision: str, device: torch.device) -> Network:
    return load_network(program_for(bundle, precision, on_gpu=True), device)


class _Executor:
    """A CUDA graph for each batch bucket, all captured before the first request."""

    reads_in_place = False

    def __init__(
        self, here: TorchGpu, network: Network, choices: Choices, buffers: Buffers
    ) -> None:
        model, launch = buffers.model, replaying(choices)
        images = here.view(buffers.images, model.input_shape(model.max_batch), np.uint8)
        logits = here.view(
            buffers.outputs[OUTPUT], (model.max_batch, *model.output_shapes[OUTPUT]), np.float32
        )

        def run(size: int) -> None:
            logits[:size] = network(launch, images[:size])

        self._here = here
        self._network: Network | None = network  # the graphs hold only its weights' addresses
        self._buckets = batch_buckets(model.max_batch)
        with here.current():
            batches = (images[:size] for size in self._buckets)
            compile_ahead(network, batches, lambda launch: [chosen_tiling(choices, launch)])
        # Largest first: the smaller ones then fit in the memory that it took.
        self._replays = {size: here.capture(partial(run, size)) for size in reversed(self._buckets)}
        here.release_cache()

    def execute(self, count: int, images: int) -> None:
        """Rows past `count` hold an earlier batch; no row's result depends on another."""
        with _explained():
            self._replays[self._buckets[bisect_left(self._buckets, count)]]()

    def close(self) -> None:
        self._replays.clear()
        self._network = None
        with _explained():
            self._here.release_cache()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except VitforgeError:
        raise
    except Exception as error:  # whatever Triton or torch raise costs this backend, not the others
        raise EngineError(f"The fused kernels failed: {error!r}") from error
