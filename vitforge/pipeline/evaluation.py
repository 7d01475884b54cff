"""Judge engines against a reference, on one sample of images."""

import importlib.util
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vitforge.bundle import Artifact, Draft, ModelSpec, ParityReport, Target, references
from vitforge.data.decoding import encoded, read_file
from vitforge.data.folders import Sample
from vitforge.data.loading import DistinctImages, LoadedImage
from vitforge.data.saved_outputs import SavedOutputs
from vitforge.data.transforms import Transform
from vitforge.engines.onnxruntime import simulation
from vitforge.engines.onnxruntime.backend import OnnxRuntimeCpu
from vitforge.engines.runner import Batch, Runner
from vitforge.errors import EngineError
from vitforge.pipeline.calibrate import calibration_fingerprints
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.pipeline.user_references import TransformRunner, find_mismatch
from vitforge.precisions import PRECISIONS
from vitforge.progress import track
from vitforge.runtime.gpu_decoding import decoding_target, open_decoder, suits_gpu
from vitforge.service.remote import RemoteRunner
from vitforge.tasks.results import ClassRecall, Flip, Judgement
from vitforge.tasks.table import task_of
from vitforge.verify.gate import Comparison, judge
from vitforge.verify.parity import BATCH, CachingRunner, VaryingBatches, compare
from vitforge.verify.self_check import read_probes, serving_batches


class Evaluation:
    """A sample of images and the reference's answers to them.

    The reference is `live` if given, else the bundle's weights in PyTorch, else fp32.onnx. With
    `transform`, the live module sees that of each file, and not our pixels.
    With `saved`, every engine fails unless the reference gives the first `saved_limit` of those
    outputs. They are seldom enough, or exact enough, to judge an engine directly.
    With `reuse`, a verdict already reached on the same images stands.
    """

    def __init__(
        self,
        draft: Draft,
        sample: Sample,
        live: Any = None,
        reuse: bool = False,
        *,
        transform: Transform | None = None,
        saved: SavedOutputs | None = None,
        saved_limit: int | None = None,
    ) -> None:
        self._draft, self._sample, self._live = draft, sample, live
        # A live module or a file of outputs may have changed since last time.
        self._reuse = reuse and live is None and saved is None
        self._images = DistinctImages(sample, draft.model.preprocess, ahead=BATCH)
        self.recall: dict[str, list[ClassRecall]] = {}
        self.flips: dict[str, list[Flip]] = {}
        self._has_torch = importlib.util.find_spec("torch") is not None
        self._transformed: TransformRunner | None = None
        self.reference_name = references.WEIGHTS if self._has_torch else references.FP32_GRAPH
        if live is not None:
            self.reference_name = references.LIVE_MODULE
        if live is not None and transform is not None:
            self.reference_name = references.MODULE_AND_TRANSFORM
            module = self._open_reference(replace(draft.model, input="float"))
            self._transformed = TransformRunner(module, transform, draft.model)
        self._mismatch = None
        if saved is not None:
            self.reference_name = references.SAVED_OUTPUTS
            with closing(self._open_reference(draft.model)) as reference:
                self._mismatch = find_mismatch(saved, reference, draft.model, saved_limit)

    def check(self, subject: EngineUnderTest) -> ParityReport:
        engine = subject.engine
        if fault := subject.find_fault():
            return self._self_check_failure(engine.artifact, engine.here, fault)
        try:
            return self._known(engine.artifact, engine.here) or self._judge(
                engine.artifact, engine.here, subject, engine.name
            )
        except EngineError:
            if not subject.fault:  # the error is the reference's
                raise
            return self._self_check_failure(engine.artifact, engine.here, subject.fault)

    def check_gpu_decoding(self, subject: EngineUnderTest) -> ParityReport:
        """Compare the engine on nvJPEG's pixels with the reference on Pillow's, by the same gate.

        Only images that the GPU would decode count. Otherwise a folder of PNGs would pass the
        decoder without ever running it.
        """
        engine, decoder = subject.engine, open_decoder(self._draft.model, subject.engine)
        target = decoding_target(engine.here)
        return self._known(engine.artifact, target) or self._judge(
            *(engine.artifact, target, subject, "decoding on the GPU"),
            images=(image for image in self._images if suits_gpu(encoded(image.path))),
            from_files=lambda paths: decoder([read_file(path, str(path)) for path in paths]),
        )

    def check_server(self, server: RemoteRunner, precision: str) -> ParityReport:
        engine = replace(self._draft.require("graph", precision), kind="engine")
        target = Target(server.url, "remote", version=server.server)
        sizes = serving_batches(server.max_batch)
        if fault := read_probes(self._draft, precision).find_fault(server, sizes):
            return self._self_check_failure(engine, target, fault.reason)
        return self._judge(engine, target, VaryingBatches(server), server.url)

    def simulate(self, precision: str) -> ParityReport:
        graph, here = self._draft.require("graph", precision), OnnxRuntimeCpu().probe()
        if known := self._known(graph, here):
            return known
        with closing(simulation.simulate(self._draft, graph)) as runner:
            return self._judge(graph, here, runner, f"{graph.file}, simulated")

    def close(self) -> None:
        if "_reference" in vars(self):
            self._reference.close()

    @cached_property
    def _reference(self) -> Runner:
        return CachingRunner(self._transformed or self._open_reference(self._draft.model))

    def _open_reference(self, model: ModelSpec) -> Runner:
        if not self._has_torch:
            return simulation.simulate(self._draft, self._draft.require("graph", "fp32"))
        from vitforge.models.reference import TorchRunner, weights_runner

        if self._live is None:
            return weights_runner(self._draft)
        return TorchRunner.of(self._live, model)

    def _known(self, artifact: Artifact, here: Target) -> ParityReport | None:
        if not self._reuse:
            return None
        wanted = (artifact.sha256, here, self._sample.key, self.reference_name)
        verdicts = [r for r in self._draft.manifest.verdicts if r.precision == artifact.precision]
        return next(
            (r for r in verdicts if (r.engine, r.target, r.image_set, r.reference) == wanted), None
        )

    def _self_check_failure(self, artifact: Artifact, here: Target, fault: str) -> ParityReport:
        failure = Judgement("fail", f"it failed its self-check: {fault}")
        model, gate = self._draft.model, PRECISIONS[str(artifact.precision)].gate
        nothing_compared = Comparison(task_of(model).metrics(model, gate))
        return self._report(artifact, here, nothing_compared, failure)

    def _judge(
        self,
        artifact: Artifact,
        here: Target,
        runner: Runner,
        name: str,
        images: Iterable[LoadedImage] | None = None,
        from_files: Callable[[list[Path]], Batch] | None = None,
    ) -> ParityReport:
        model, gate = self._draft.model, PRECISIONS[str(artifact.precision)].gate
        used = calibration_fingerprints(self._draft, str(artifact.precision))
        images = track(images or self._images, f"Checking {name}", len(self._sample))
        if self._transformed:
            images = self._transformed.noting(images)
        comparison = compare(
            runner, self._reference, images, gate, model, used, from_files=from_files
        )
        judgement = judge(comparison, gate, model.random_weights)
        if self._mismatch:
            judgement = Judgement("fail", self._mismatch)
        report = self._report(artifact, here, comparison, judgement)
        figures = comparison.metrics.figures()
        self._draft.record(report)
        self.flips[report.name], self.recall[report.name] = figures.flipped_images, figures.recall
        return report

    def _report(
        self, artifact: Artifact, here: Target, comparison: Comparison, judgement: Judgement
    ) -> ParityReport:
        figures = comparison.metrics.figures()
        return ParityReport(
            engine=artifact.sha256,
            target=here,
            precision=str(artifact.precision),
            simulated=artifact.kind == "graph",
            reference=self.reference_name,
            image_set=self._sample.key,
            verdict=judgement.verdict,
            reason=judgement.reason,
            images=comparison.images,
            labelled_images=figures.labelled_images,
            agreement=figures.agreement,
            top1=figures.top1,
            reference_top1=figures.reference_top1,
            logit_error=comparison.logit_error,
            flips=figures.flips,
            tied_flips=figures.tied_flips,
            more_images=judgement.more_images,
            calibration_images=comparison.calibration_images,
            unreadable_images=len(self._images.unreadable),
            figures=figures.others,
        )
