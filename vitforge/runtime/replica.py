"""One engine, open on one device, and whether that device still answers correctly."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing

from vitforge import host
from vitforge.bundle import Bundle
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.request import Request
from vitforge.engines.runner import Batch
from vitforge.engines.streams import cpu_step
from vitforge.errors import DeviceLostError, EngineError
from vitforge.outputs import Outputs, finite_rows
from vitforge.runtime.carry_over import carry_over, needs_carrying_over
from vitforge.runtime.gpu_decoding import GpuDecoder, proven_decoder
from vitforge.runtime.selection import choose, open_engine
from vitforge.runtime.unused_gpu import find_unused_gpu
from vitforge.verify.self_check import read_probes

log = logging.getLogger(__name__)


class Replica:
    """`step` is the largest batch worth giving it. Once `fault` is set, it never runs again."""

    def __init__(self, bundle: Bundle, request: Request) -> None:
        self.engine, self.reason = choose(bundle, request)
        self.on_gpu = self.engine.here.device == "cuda"
        self.device = f"cuda:{self.engine.gpu_index}" if self.on_gpu else "cpu"
        # Asking CUDA takes time, so only a machine that has a GPU is asked.
        may_waste_gpu = not self.on_gpu and host.has_nvidia_gpu()
        if may_waste_gpu and (unused := find_unused_gpu(bundle, request)):
            log.warning("%s", unused.reason)
        self.step = bundle.model.max_batch if self.on_gpu else cpu_step(bundle.model)
        self.fault: str | None = None
        self.decoder: GpuDecoder | None = proven_decoder(bundle, self.engine)
        self._probes = read_probes(bundle, self.engine.precision)
        with ExitStack() as on_failure:
            self._runner = on_failure.enter_context(closing(open_engine(bundle, self.engine)))
            if needs_carrying_over(bundle, self.engine):
                self.reason = carry_over(bundle, self.engine, self._runner)
            on_failure.pop_all()

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        """If a batch fails, a self-check finds out whether the device or the batch is at fault."""
        self._require_sound()
        try:
            outputs = self._runner.run(batch, crowded)
        except EngineError:
            self.check([1])
            raise
        if not finite_rows(outputs).all():
            self.check([1])
        self._require_sound()
        return outputs

    def check(self, batch_sizes: Iterable[int]) -> None:
        """Run the self-check. If it fails, nothing runs here again."""
        self._require_sound()
        if fault := self._probes.find_fault(self._runner, batch_sizes):
            self.retire(fault.reason)
        self._require_sound()

    def retire(self, fault: str) -> None:
        self.fault = (
            f"The {self.engine.name} engine failed its self-check on {self.device}: {fault}. "
            "Check the device, and start again."
        )
        log.error("%s", self.fault)

    def close(self) -> None:
        self._runner.close()

    def _require_sound(self) -> None:
        if self.fault:
            raise DeviceLostError(self.fault)


def replica_for(batch: Batch, replicas: Sequence[Replica]) -> Replica:
    """The replica on the GPU that holds `batch`, or else one that will say why it cannot run it."""
    if len(replicas) == 1 or not isinstance(batch, DeviceArray):
        return replicas[0]
    asked = next((replica for replica in replicas if not replica.fault), replicas[0])
    with closing(Gpu(asked.engine.gpu_index)) as gpu, gpu.current():
        index = gpu.index_holding(batch)
    return next((replica for replica in replicas if replica.engine.gpu_index == index), asked)
