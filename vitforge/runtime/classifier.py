"""Run a bundle on images, whatever its task."""

import logging
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from vitforge.bundle import Bundle, open_bundle
from vitforge.bundle.manifest import recipe_of
from vitforge.data.decoding import ImageInput
from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.request import Request
from vitforge.engines.runner import Batch
from vitforge.errors import BundleError, EngineError, ImageError, InputError, WrongResultError
from vitforge.names import OUTPUT
from vitforge.outputs import Outputs, Values, empty_outputs, finite_rows, join_batches
from vitforge.runtime.replica import Replica, replica_for
from vitforge.runtime.scheduler import Finish, Scheduler, Source
from vitforge.tasks.results import Prediction
from vitforge.tasks.table import task_of
from vitforge.tasks.task import PictureSize

log = logging.getLogger(__name__)

T = TypeVar("T")


class Classifier:
    """A bundle's engine, held in memory on one device or several. Safe to share between threads.

    `fingerprint` is the same for two classifiers only if they compute the same thing.
    """

    def __init__(self, bundle: Bundle, requests: Sequence[Request]) -> None:
        self.model, self.task = bundle.model, task_of(bundle.model)
        self.manifest = bundle.manifest
        self.model.preprocess.require_libraries()
        with ExitStack() as opened:
            self.replicas = [opened.enter_context(closing(Replica(bundle, r))) for r in requests]
            if len({replica.engine.precision for replica in self.replicas}) > 1:
                engines = ", ".join(f"{r.device}: {r.engine.name}" for r in self.replicas)
                raise InputError(f"The devices' defaults differ ({engines}). Name one precision.")
            self._closer = weakref.finalize(self, opened.pop_all().close)
        self.engine, self.reason = self.replicas[0].engine, self.replicas[0].reason
        self.fingerprint = recipe_of(
            self.engine.artifact.sources, asdict(self.model, dict_factory=_set_fields)
        )
        log.info("Running %s: %s.", self.engine.name, self.reason)
        if self.model.random_weights:
            log.warning("This bundle has random weights: its answers mean nothing.")

    def preprocess(self, image: ImageInput) -> Pixels:
        """uint8 [H, W, 3], resized and cropped as the model expects."""
        return self.model.preprocess(image)

    def outputs(self, batch: Any) -> Outputs:
        """Every output of the model by name, for a batch such as `logits` takes."""
        return self._run(batch)

    def logits(self, batch: Any) -> Values:
        """uint8 [N, H, W, 3] -> float32 [N, classes], or [N, classes, h, w] for segmentation.

        A GPU engine also reads anything with `__cuda_array_interface__` in place. A bundle
        exported with `--input float` also takes normalised float32 [N, 3, H, W].
        """
        if OUTPUT not in self.model.output_shapes:
            raise InputError(
                f"This bundle outputs {', '.join(self.model.output_shapes)}, not logits. "
                f"Call {'outputs' if self.model.output == OUTPUT else 'features'}()."
            )
        return self._run(batch)[OUTPUT]

    def features(self, batch: Any) -> Any:
        """An embedding bundle's float32 [N, C], or a pyramid bundle's list of [N, C, H, W]."""
        if self.model.output == OUTPUT:
            raise InputError("This bundle outputs logits. Export it with --output for features.")
        maps = list(self._run(batch).values())
        return maps if self.model.output == "pyramid" else maps[0]

    def predict(self, images: Iterable[ImageInput], top_k: int | None = None) -> list[Prediction]:
        """A result for each path, bytes, PIL image or RGB array. A bad one raises ImageError.

        `top_k` is how many classes to rank: 5 by default, but a multi-label model gives
        all of its classes, unranked.
        """
        predictions = []
        for result in self.predict_each(images, top_k):
            if isinstance(result, ImageError):
                raise result
            predictions.append(result)
        return predictions

    def predict_each(
        self, images: Iterable[Source], top_k: int | None = None, *, readers: int = 0
    ) -> Generator[Prediction | ImageError, None, None]:
        """As `predict`, but lazily, and yielding a bad image's error in its place.

        On slow storage, `readers` images are read at once.
        """
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            raise InputError("predict takes a list of images. For one, call predict([image]).")
        finish = self.predictor(top_k)
        yield from self.map(((image, finish) for image in images), readers)

    def map(
        self, images: Iterable[tuple[Source, Finish[T]]], readers: int = 0
    ) -> Generator[T | ImageError, None, None]:
        """What each image's own function makes of its outputs, in order and in constant memory."""
        self._require_open()
        with closing(Scheduler(self.model, self.replicas, readers=readers)) as scheduler:
            yield from scheduler.map(images)

    def predictor(self, top_k: int | None) -> Finish[Prediction]:
        """The function that makes one image's outputs into its prediction."""
        self.task.require_predictions(self.model)
        top_k = self.task.top_k(top_k)

        def predict(outputs: Outputs, size: PictureSize) -> Prediction:
            self.require_finite(outputs)
            return self.task.prediction(self.model, outputs, size, top_k)

        return predict

    def require_finite(self, outputs: Outputs) -> None:
        if not finite_rows(outputs).all():
            raise WrongResultError(
                f"The {self.engine.name} engine gave non-finite logits. Use precision fp32."
            )

    def rank(self, logits: Values, top_k: int | None = None) -> list[Prediction]:
        """The predictions for a batch's `logits`. A mask takes the picture to be the input."""
        predict, (height, width) = self.predictor(top_k), self.model.preprocess.size
        return [predict({OUTPUT: row[None]}, (width, height)) for row in logits]

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Classifier {self.model.name}: {self.engine.name} ({self.reason})>"

    def _require_open(self) -> None:
        if not self._closer.alive:
            raise EngineError("This classifier has been closed. Load the bundle again.")

    def _run(self, batch: Any) -> Outputs:
        self._require_open()
        images = self._checked(batch)
        if not len(images):
            return empty_outputs(self.model.output_shapes, 0)
        if len(self.replicas) == 1 or isinstance(images, DeviceArray):
            return replica_for(images, self.replicas).run(images)
        with closing(Scheduler(self.model, self.replicas)) as scheduler:
            return join_batches(job.result() for job in scheduler.submit_tensor(images))

    def _checked(self, batch: Any) -> Batch:
        model, images = self.model, batch
        if not hasattr(batch, "__cuda_array_interface__"):
            images = np.ascontiguousarray(batch)
            if (images.dtype, images.shape[1:]) == (np.uint8, (*model.preprocess.size, 3)):
                return model.as_input(images)
        elif self.engine.here.device == "cuda":
            images = DeviceArray.of(batch)
        else:
            raise InputError(
                f"The batch is on a GPU, but the engine is {self.engine.name}. "
                "Copy it to the host, or load the bundle with device='cuda'."
            )
        if (images.dtype, images.shape[1:]) != (model.input_dtype, model.input_shape(0)[1:]):
            wanted = ", ".join(map(str, model.input_shape(0)[1:]))
            raise InputError(
                f"A batch must be {model.input_dtype} [N, {wanted}], not {images.dtype} "
                f"{list(images.shape)}. Stack the results of preprocess(), and do not normalise."
            )
        return images


def _set_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leaving out None keeps a fingerprint, and so a job's progress, when a field is added."""
    return {name: value for name, value in fields if value is not None}


def load(
    bundle: str | Path,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
) -> Classifier:
    """Open the fastest engine of `bundle` that passed parity here, among those that fit.

    `bundle` is a folder or an fsspec URL. With `device="cuda:0,1"`, each of those GPUs gets a
    replica.
    """
    requests, opened = Request.for_each_device(precision, backend, device), open_bundle(bundle)
    while True:
        try:
            return Classifier(opened, requests)
        except BundleError:
            # A writer may have committed between our reading the manifest and its files.
            stale, opened = opened, open_bundle(bundle)
            if opened.manifest == stale.manifest:
                raise
