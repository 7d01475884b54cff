"""One engine, open on one device, and whether that device still answers rightly."""

import logging
from collections.abc import Iterable

import numpy as np

from vitforge.bundle import Bundle
from vitforge.engines.request import Request
from vitforge.engines.runner import Batch, Logits
from vitforge.engines.streams import StreamRunner, cpu_step
from vitforge.errors import DeviceLostError, EngineError
from vitforge.runtime.gpu_decoding import GpuDecoder, proven_decoder
from vitforge.runtime.selection import choose, open_engine
from vitforge.verify.self_check import read_probes

log = logging.getLogger(__name__)


class Replica:
    """`step` is the batch size past which it gains nothing. `fault`, once set, stays."""

    def __init__(self, bundle: Bundle, request: Request) -> None:
        self.engine, self.reason = choose(bundle, request)
        self.on_gpu = self.engine.here.device == "cuda"
        self.device = f"cuda:{self.engine.gpu_index}" if self.on_gpu else "cpu"
        self.step = bundle.model.max_batch if self.on_gpu else cpu_step(bundle.model)
        self.fault: str | None = None
        self.decoder: GpuDecoder | None = proven_decoder(bundle, self.engine)
        self._probes = read_probes(bundle, self.engine.precision)
        self._runner = open_engine(bundle, self.engine)

    def run(self, batch: Batch, crowded: bool = False) -> Logits:
        """After a failure, the probes tell a lost device from one bad batch."""
        self._require_sound()
        runner = self._runner
        try:
            logits = (
                runner.run(batch, crowded)
                if isinstance(runner, StreamRunner)
                else runner.run(batch)
            )
        except EngineError:
            self.check([1])
            raise
        if not np.isfinite(logits).all():
            self.check([1])
        self._require_sound()
        return logits

    def check(self, batch_sizes: Iterable[int]) -> None:
        """Run the self-check. If it fails, nothing runs here again."""
        self._require_sound()
        try:
            fault = self._probes.find_fault(self._runner, batch_sizes)
        except EngineError as error:
            fault = str(error)
        if fault:
            self.retire(fault)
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
