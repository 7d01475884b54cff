"""The server's metrics, for Prometheus and for Triton Inference Server's statistics extension."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vitforge.options import MAX_BATCH_LIMIT
from vitforge.runtime.replica import Replica

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = [1 << power for power in range(MAX_BATCH_LIMIT.bit_length())]


class Metrics:
    def __init__(self, queued_bytes: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: Any, *labels: str) -> Histogram:
            labels = ("model", *labels)
            return Histogram(f"vitforge_{name}", text, labels, registry=registry, buckets=buckets)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"vitforge_{name}", text, labels, registry=registry)

        self.latency = histogram(
            "request_latency_seconds", "From headers to reply.", _SECONDS, "endpoint", "status"
        )
        self.wait = histogram("queue_wait_seconds", "From decoded to running.", _SECONDS)
        self.batch_size = histogram("batch_size", "Images in each batch.", _SIZES)
        self.batch_seconds = histogram("batch_seconds", "Each batch in the engine.", _SECONDS)
        self.depth = gauge("queue_depth", "Images accepted and not yet answered.", "model")
        self.ready = gauge("ready", "1 while a replica passes its self-check.", "model", "device")
        # The hash has a series of its own. As a label on the others, each version would add more.
        self.info = gauge("model_info", "1 for the version that is serving.", "model", "hash")
        self.reloads = Counter(
            "vitforge_reloads", "Reloads that have ended.", ("model", "outcome"), registry=registry
        )
        gauge("queued_bytes", "Held by accepted requests.").set_function(queued_bytes)


@dataclass
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.ns += round(seconds * 1e9)


class ModelMetrics:
    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics, self._name, self._lock = metrics, name, threading.Lock()
        self._wait, self._sizes, self._seconds = (
            each.labels(name) for each in (metrics.wait, metrics.batch_size, metrics.batch_seconds)
        )
        self.depth = metrics.depth.labels(name)
        self._durations = {
            key: _Duration() for key in ("success", "fail", "queue", "compute_infer")
        }
        self._batches: dict[int, _Duration] = defaultdict(_Duration)
        self._last_ms = 0
        # The gauges' series that describe the version in service, by their second label.
        self._of_version: list[tuple[Gauge, str]] = []
        for outcome in ("loaded", "unchanged", "failed"):  # an alert on a rise needs the 0 first
            metrics.reloads.labels(name, outcome)

    def now_serving(self, hash: str, replicas: Sequence[Replica]) -> None:
        info, ready = self._metrics.info, self._metrics.ready
        for gauge, label in self._of_version:
            gauge.remove(self._name, label)
        info.labels(self._name, hash).set(1)
        for replica in replicas:
            ready.labels(self._name, replica.device).set_function(lambda r=replica: not r.fault)  # type: ignore[misc]
        self._of_version = [(info, hash), *{(ready, replica.device) for replica in replicas}]

    def reload_ended(self, outcome: str) -> None:
        self._metrics.reloads.labels(self._name, outcome).inc()

    def request_ended(self, endpoint: str, status: int, seconds: float) -> None:
        self._metrics.latency.labels(self._name, endpoint, status).observe(seconds)
        self._durations["success" if status == 200 else "fail"].add(seconds)
        self._last_ms = time.time_ns() // 1_000_000

    def batch_ran(self, size: int, seconds: float, waits: list[float]) -> None:
        """Called from the batcher's threads."""
        self._sizes.observe(size)
        self._seconds.observe(seconds)
        for wait in waits:
            self._wait.observe(wait)
        with self._lock:
            self._batches[size].add(seconds)
            self._durations["queue"].add(sum(waits), len(waits))
            self._durations["compute_infer"].add(seconds * len(waits), len(waits))

    def statistics(self) -> dict[str, Any]:
        # Copies are part of compute_infer and there is no cache, but clients look these up.
        copies = {key: asdict(_Duration()) for key in ("compute_input", "compute_output")}
        cache = {key: asdict(_Duration()) for key in ("cache_hit", "cache_miss")}
        with self._lock:
            durations = {key: asdict(duration) for key, duration in self._durations.items()}
            return {
                "last_inference": self._last_ms,
                "inference_count": sum(size * ran.count for size, ran in self._batches.items()),
                "execution_count": sum(ran.count for ran in self._batches.values()),
                "inference_stats": durations | copies | cache,
                "batch_stats": [
                    {"batch_size": size, "compute_infer": asdict(ran), **copies}
                    for size, ran in sorted(self._batches.items())
                ],
            }
