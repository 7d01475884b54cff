"""Build and open `fused` engines. An engine is a tuning: the weights stay the bundle's own."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch

from vitforge.bundle import Artifact, Bundle
from vitforge.bundle.probes import probe_images
from vitforge.calibration.quantised import parse_layers
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.lanes import Buffers, LaneRunner
from vitforge.errors import EngineError, VitforgeError
from vitforge.kernels.launching import Launcher
from vitforge.kernels.network import Network, fuse
from vitforge.kernels.torch_gpu import TorchGpu
from vitforge.kernels.tuning import batch_buckets, replaying, tune
from vitforge.models.reference import source_model
from vitforge.names import OUTPUT
from vitforge.precisions import CALIBRATED

FP8_CAPABILITY = (8, 9)


def build_engine(bundle: Bundle, graph: Artifact, gpu_index: int) -> bytes:
    with closing(Gpu(gpu_index)) as gpu, gpu.current(), _explained():
        if graph.precision == "fp8" and gpu.capability < FP8_CAPABILITY:
            raise EngineError(f"{gpu.name} has no FP8. It needs an Ada or Hopper GPU, or later.")
        here = TorchGpu(gpu_index, gpu.stream())
        with here.current():
            batch = probe_images(bundle, bundle.model.max_batch)
            network = network_of(bundle, str(graph.precision), here.device)
            choices = tune(network, torch.from_numpy(batch).to(here.device), here.seconds_for)
        del network
        here.release_cache()
    # The graph's hash makes the engine's own change with the weights, so no verdict carries over.
    return json.dumps({"graph": graph.sha256, "tilings": choices}, indent=0).encode()


def open_engine(bundle: Bundle, engine: Artifact, gpu_index: int) -> LaneRunner:
    launch = replaying(json.loads(bundle.read(engine))["tilings"])
    networks: list[Network] = []

    def make_executor(buffers: Buffers) -> _Executor:
        with _explained():
            here = TorchGpu(gpu_index, buffers.stream)
            if not networks:  # lanes share the weights
                with here.current():
                    networks.append(network_of(bundle, str(engine.precision), here.device))
            return _Executor(here, networks[0], launch, buffers)

    return LaneRunner(Gpu(gpu_index), bundle.model, make_executor)


def network_of(bundle: Bundle, precision: str, device: torch.device) -> Network:
    layers = {}
    if precision in CALIBRATED:
        layers = parse_layers(bundle.read(bundle.require("scales", precision)))
    return fuse(source_model(bundle), bundle.model.preprocess, layers, device)


class _Executor:
    """A CUDA graph for each batch bucket, all captured before the first request."""

    reads_in_place = False

    def __init__(
        self, here: TorchGpu, network: Network, launch: Launcher, buffers: Buffers
    ) -> None:
        model = buffers.model
        images = here.view(buffers.images, model.input_shape(model.max_batch), np.uint8)
        logits = here.view(
            buffers.outputs[OUTPUT], (model.max_batch, len(model.classes.names)), np.float32
        )

        def run(size: int) -> None:
            logits[:size] = network(launch, images[:size])

        self._here = here
        self._network: Network | None = network  # the graphs hold only its weights' addresses
        self._buckets = batch_buckets(model.max_batch)
        # Largest first: the smaller ones then fit in the memory that it took.
        self._replays = {size: here.capture(partial(run, size)) for size in reversed(self._buckets)}
        here.release_cache()

    def execute(self, count: int, images: int) -> None:
        """Rows past `count` hold an earlier batch; no row's result depends on another."""
        self._replays[self._buckets[bisect_left(self._buckets, count)]]()

    def close(self) -> None:
        self._replays.clear()
        self._network = None
        self._here.release_cache()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except VitforgeError:
        raise
    except Exception as error:  # whatever Triton or torch raise costs this backend, not the others
        raise EngineError(f"The fused kernels failed: {error!r}") from error
