"""One version of a bundle, as the server holds it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from vitforge.bundle.manifest import recipe_of
from vitforge.errors import DeviceLostError
from vitforge.names import INPUT
from vitforge.outputs import batch_limit
from vitforge.runtime.batcher import Job
from vitforge.runtime.classifier import Classifier
from vitforge.runtime.scheduler import Scheduler
from vitforge.service.kserve import datatype_of
from vitforge.service.online.metrics import ModelMetrics
from vitforge.service.triton_server import VERSION, model_config
from vitforge.verify.self_check import serving_batches

WATCH_SECONDS, HUNG_SECONDS = 5.0, 60.0
# What a reply calls the hash: in its headers, and in its JSON.
HASH_HEADER, HASH_FIELD = "Vitforge-Model-Hash", "model_hash"


class ServedModel:
    """Creating one self-checks its engines, whatever the bundle records, which also warms them.

    If they pass, it takes over what `owned` holds, and closes that when it is closed itself.
    """

    def __init__(
        self,
        name: str,
        classifier: Classifier,
        metrics: ModelMetrics,
        max_pixels: int,
        owned: ExitStack,
    ) -> None:
        self.name, self.classifier, self.spec = name, classifier, classifier.model
        self.metrics, self.hash = metrics, model_hash(classifier)
        is_named = classifier.task.has_classes and not self.spec.classes.are_numbered
        self.labels = self.spec.classes.names if is_named else ()
        for replica in classifier.replicas:
            replica.check(serving_batches(min(replica.step, batch_limit(self.spec.output_shapes))))
        self.scheduler = Scheduler(
            self.spec, classifier.replicas, max_pixels=max_pixels, observer=self.metrics.batch_ran
        )
        self._owned = owned.pop_all()
        self._users, self._unused = 0, asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def fault(self) -> str | None:
        """Why it is not ready. While any replica is left, it still answers."""
        return next((replica.fault for replica in self.classifier.replicas if replica.fault), None)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps this version open, even if a newer one replaces it meanwhile."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def drain(self) -> None:
        """Wait until nothing uses it, and stop watching it. It may then be closed."""
        while self._users:
            self._unused.clear()
            await self._unused.wait()
        if self._watcher:
            self._watcher.cancel()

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

    def start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """Finds a GPU that was lost while idle, has hung, or has begun to answer wrongly."""
        while gpus := [r for r in self.classifier.replicas if r.on_gpu and not r.fault]:
            await asyncio.sleep(WATCH_SECONDS)
            for replica in gpus:
                try:
                    with self.in_use():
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
            "parameters": {HASH_FIELD: self.hash},
        }

    def config(self) -> dict[str, Any]:
        config = model_config(self.name, self.spec, self.classifier.engine.precision, "vitforge")
        config["parameters"][f"vitforge_{HASH_FIELD}"] = {"string_value": self.hash}
        return config

    def close(self) -> None:
        """Waits for any batch that is still running for a client who has left."""
        with self._owned:
            self.scheduler.close()


def model_hash(classifier: Classifier) -> str:
    """Changes whenever the answers could.

    The fingerprint covers the weights, preprocessing, classes and task. Two backends, or two JPEG
    decoders, share a fingerprint and still differ in the last digits.
    """
    engines = sorted({(r.engine.name, r.engine.artifact.sha256) for r in classifier.replicas})
    decodes_on_gpu = all(replica.decoder for replica in classifier.replicas)
    return recipe_of(classifier.fingerprint, engines, decodes_on_gpu)
