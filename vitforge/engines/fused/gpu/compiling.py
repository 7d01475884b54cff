"""Compile a network's kernels ahead of their first use, on every core."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from vitforge import host
from vitforge.engines.fused.gpu.launching import Launch, Tiling
from vitforge.engines.fused.gpu.network import Network

log = logging.getLogger(__name__)


class _Compilers(ThreadPoolExecutor):
    """Threads are enough: the time goes in Triton's native passes and in ptxas."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        # Logging tells the process that is waiting for this build that it has not hung.
        future.add_done_callback(lambda _: log.debug("Compiled a kernel."))
        return future


def compile_ahead(
    network: Network, batches: Iterable[Tensor], tilings_of: Callable[[Launch], list[Tiling]]
) -> None:
    """Compile `tilings_of` each launch that `network` makes on `batches`. No kernel is run.

    One that does not compile raises its error when it is first launched.
    """
    seen = set()

    def submit(launch: Launch) -> None:
        if launch.key not in seen:
            seen.add(launch.key)
            for tiling in tilings_of(launch):
                launch.compile(tiling)

    with (
        torch.no_grad(),
        _Compilers(host.core_count()) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        for images in batches:
            network(submit, images)
