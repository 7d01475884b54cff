"""The same job on Ray Data, with an engine in each actor. The driver keeps the journal."""

import logging
import os
import pickle
import platform
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vitforge import host
from vitforge.bundle import open_bundle
from vitforge.data.loading import batched
from vitforge.engines.request import Request
from vitforge.errors import EngineError, InputError, UnavailableError, VitforgeError
from vitforge.runtime.classifier import Classifier, load
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.rows import EngineFacts, Result, Work, classify

log = logging.getLogger(__name__)

T = TypeVar("T")

# Blocks are kept small: a lost worker's block runs again, and progress is saved per block.
BLOCKS_PER_ACTOR, BLOCK_IMAGES = 8, (16, 1024)

# The arguments of `load`.
Choice = tuple[str, str | None, str | None, str | None]


class Cluster:
    """An actor for each GPU; or, on CPUs, actors as large as the smallest node."""

    def __init__(self, ray: Any, choice: Choice) -> None:
        self._ray, self._choice = ray, choice
        nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        devices = {backend.device for backend in Request(*choice[1:]).backends()}
        on_gpus = "cuda" in devices and any(node.get("GPU") for node in nodes)
        if on_gpus:
            nodes = [node for node in nodes if node.get("GPU")]
        if not nodes or not (on_gpus or "cpu" in devices):
            raise UnavailableError(
                "The Ray cluster has no node for this engine. Start its workers."
            )
        cores = max(1, min(int(n["CPU"] / (n["GPU"] if on_gpus else 1)) for n in nodes))
        self._actors = sum(int(n["GPU"] if on_gpus else n["CPU"] / cores) for n in nodes)
        self._resources = {
            "num_cpus": cores,
            "num_gpus": int(on_gpus),
            "runtime_env": {"env_vars": {host.CORES_VARIABLE: str(cores), **host.NO_TELEMETRY}},
        }
        with self._explained():
            describe = ray.remote(max_calls=1, **self._resources)(_describe)
            self.engine: EngineFacts = _unwrapped(ray.get(describe.remote(choice)))
        log.info(
            "Running %s on %d Ray actors: %s.", self.engine.name, self._actors, self.engine.reason
        )

    def classify(
        self, count: int, entries: Iterable[Entry], work: Work
    ) -> Generator[Result, None, None]:
        """In any order. Ray runs a lost worker's blocks again."""
        import pyarrow as pa

        ray, (fewest, most) = self._ray, BLOCK_IMAGES
        if work.file_fields or "outputs" in work.fields:  # each result may take megabytes
            most = fewest
        size = int(np.clip(count // (self._actors * BLOCKS_PER_ACTOR), fewest, most))
        # Each block is one opaque cell. Ray's object store spills them, so the driver stays small.
        blocks = [ray.put(pa.table({"cell": [pickle.dumps(x)]})) for x in batched(entries, size)]
        with self._explained():
            dataset = ray.data.from_arrow_refs(blocks)
            dataset.context.enable_progress_bars = False  # ours also knows of earlier runs
            results = dataset.map_batches(
                _Actor,
                batch_size=None,
                fn_constructor_args=(self._choice, self.engine, work),
                compute=ray.data.ActorPoolStrategy(min_size=1, max_size=self._actors),
                **self._resources,
            )
            for block in results.iter_batches(batch_size=None, prefetch_batches=0):
                for cell in block["cell"]:
                    yield from _unwrapped(pickle.loads(cell))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise EngineError(
                "Ray could not run the job. Each node needs vitforge installed, and the bundle and "
                f"images at the same paths. Running it again resumes. Ray said:\n{error}"
            ) from error


@contextmanager
def open_cluster(
    address: str | None,
    bundle: str | Path,
    precision: str | None,
    backend: str | None,
    device: str | None,
) -> Iterator[Cluster]:
    """A program that has already called ray.init keeps its connection."""
    ray = host.require("ray", "--ray", host.install_extra("ray"))
    host.require("ray.data", "--ray", host.install_extra("ray"))
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray hands out the GPUs itself. Use --device cpu or cuda, not {device}.")
    Request(precision, backend, device)
    open_bundle(bundle)  # a mistyped bundle should not wait for Ray
    folder = host.local_path(bundle)
    choice = (os.path.abspath(folder) if folder else str(bundle), precision, backend, device)
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            # Workers' output would otherwise land on our stdout.
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="WARNING")
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Ray cannot be reached at {address}: {error}") from error
    try:
        yield Cluster(ray, choice)
    finally:
        if is_ours:
            ray.shutdown()


class _Actor:
    """Our own errors go back as values, so that Ray neither retries them nor buries them."""

    def __init__(self, choice: Choice, engine: EngineFacts, work: Work) -> None:
        self._choice, self._engine, self._work = choice, engine, work

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        return {"cell": [pickle.dumps(self._answer(pickle.loads(cell))) for cell in block["cell"]]}

    def _answer(self, entries: list[Entry]) -> list[Result] | VitforgeError:
        try:
            return list(classify(self._classifier, entries, self._work))
        except VitforgeError as error:
            return _on_this_node(error)

    @cached_property
    def _classifier(self) -> Classifier:
        classifier = load(*self._choice)
        if classifier.fingerprint != self._engine.fingerprint:
            raise InputError(
                f"The bundle here ({classifier.engine.name}) is not the job's model "
                f"({self._engine.name}). Give every node the same bundle, and name a --precision."
            )
        return classifier


def _describe(choice: Choice) -> EngineFacts | VitforgeError:
    try:
        with load(*choice) as classifier:
            return EngineFacts.of(classifier)
    except VitforgeError as error:
        return _on_this_node(error)


def _on_this_node(error: VitforgeError) -> VitforgeError:
    return type(error)(f"On the Ray node {platform.node()}: {error}")


def _unwrapped(answer: T | VitforgeError) -> T:
    if isinstance(answer, VitforgeError):
        raise answer
    return answer
