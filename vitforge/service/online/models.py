"""One bundle as the server holds it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from vitforge.errors import DeviceLostError
from vitforge.names import INPUT
from vitforge.outputs import batch_limit
from vitforge.runtime.batcher import Job
from vitforge.runtime.classifier import Classifier
from vitforge.runtime.scheduler import Scheduler
from vitforge.service.kserve import datatype_of
from vitforge.service.online.metrics import Metrics, ModelMetrics
from vitforge.service.triton_server import VERSION, model_config
from vitforge.verify.self_check import serving_batches

WATCH_SECONDS, HUNG_SECONDS = 5.0, 60.0


class ServedModel:
    """Creating one self-checks its engines, whatever the bundle records, which also warms them."""

    def __init__(
        self, name: str, classifier: Classifier, metrics: Metrics, max_pixels: int
    ) -> None:
        self.name, self.classifier, self.spec = name, classifier, classifier.model
        self.metrics = ModelMetrics(metrics, name)
        is_named = classifier.task.has_classes and not self.spec.classes.are_numbered
        self.labels = self.spec.classes.names if is_named else ()
        for replica in classifier.replicas:
            replica.check(serving_batches(min(replica.step, batch_limit(self.spec.output_shapes))))
            metrics.ready.labels(name, replica.device).set_function(lambda r=replica: not r.fault)  # type: ignore[misc]
        self.scheduler = Scheduler(
            self.spec, classifier.replicas, max_pixels=max_pixels, observer=self.metrics.batch_ran
        )

    @property
    def fault(self) -> str | None:
        """Why it is not ready. While any replica is left, it still answers."""
        return next((replica.fault for replica in self.classifier.replicas if replica.fault), None)

    async def gather(
        self, jobs: Sequence[Job], on_result: Callable[[Any], None] | None = None
    ) -> list[Any]:
        """The jobs' results. If one fails, or the client leaves, the others are dropped."""
        self.metrics.depth.inc(images := sum(job.size for job in jobs))
        try:
            results = []
            for job in jobs:
                results.append(await asyncio.wrap_future(job))
                if on_result:
                    on_result(results[-1])
            return results
        finally:
            self.metrics.depth.dec(images)
            for job in jobs:
                job.cancel()

    async def watch(self) -> None:
        """Finds a GPU that was lost while idle, has hung, or has begun to answer wrongly."""
        while gpus := [r for r in self.classifier.replicas if r.on_gpu and not r.fault]:
            await asyncio.sleep(WATCH_SECONDS)
            for replica in gpus:
                try:
                    await asyncio.wait_for(asyncio.to_thread(replica.check, [1]), HUNG_SECONDS)
                except asyncio.TimeoutError:
                    replica.retire(f"it gave no answer in {HUNG_SECONDS:g} s")
                except DeviceLostError:
                    continue

    def metadata(self) -> dict[str, Any]:
        def tensor(name: str, datatype: str, shape: Sequence[int]) -> dict[str, Any]:
            return {"name": name, "datatype": datatype, "shape": [-1, *shape]}

        spec = self.spec
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "vitforge",
            "inputs": [tensor(INPUT, datatype_of(spec.input_dtype), spec.input_shape(0)[1:])],
            "outputs": [tensor(name, "FP32", shape) for name, shape in spec.output_shapes.items()],
        }

    def config(self) -> dict[str, Any]:
        return model_config(self.name, self.spec, self.classifier.engine.precision, "vitforge")

    def close(self) -> None:
        self.scheduler.close()
