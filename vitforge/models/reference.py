"""The PyTorch model as a Runner: what every engine is judged against."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from vitforge import host
from vitforge.bundle import Bundle, ModelSpec
from vitforge.data.preprocess import Preprocess
from vitforge.engines.onnxruntime.head import with_head
from vitforge.engines.runner import Batch, Runner
from vitforge.models.base import Model
from vitforge.models.catalogue import parse_architecture
from vitforge.models.loading import weights
from vitforge.models.pixels import PixelModel, as_tuple, folded_backbone
from vitforge.names import OUTPUT, head_input_name, output_names
from vitforge.outputs import Outputs, join_batches

# Larger batches fall out of the CPU's cache, and take longer per image.
_CHUNK_PIXELS = 4 * 224 * 224


class TorchRunner:
    """Runs a copy of `module` on the CPU in FP32, where no TF32 or autocast setting reaches it.

    `names` are those of the tensors that it returns, if they are not the usual ones of `output`.
    """

    def __init__(
        self,
        module: nn.Module,
        preprocess: Preprocess,
        output: str = "logits",
        input: str = "uint8",
        names: Sequence[str] | None = None,
    ) -> None:
        copied = copy.deepcopy(module).to("cpu", torch.float32)
        self._model = PixelModel(copied, preprocess.mean, preprocess.std, output, input).eval()
        self._names, self._chunk = names, max(1, _CHUNK_PIXELS // math.prod(preprocess.size))

    @classmethod
    def of(cls, module: nn.Module, spec: ModelSpec) -> "TorchRunner":
        """`module` is one of our models, or a LiveModule, whose forward gives all of `spec`'s."""
        output = spec.output if isinstance(module, Model) else OUTPUT
        return cls(module, spec.preprocess, output, spec.input, list(spec.output_shapes))

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            chunks = torch.tensor(np.asarray(batch)).split(self._chunk)
            return join_batches(self._named(as_tuple(self._model(chunk))) for chunk in chunks)

    def close(self) -> None:
        pass

    def _named(self, results: tuple[Tensor, ...]) -> Outputs:
        names = self._names or output_names(self._model.output, len(results))
        return {name: result.numpy() for name, result in zip(names, results, strict=True)}


class _WithHead:
    """A bundle has no code for its model's own head, so that runs from head.onnx."""

    def __init__(self, bundle: Bundle) -> None:
        spec, model = bundle.model, source_model(bundle)
        names = [head_input_name(stage) for stage in range(len(model.config.depths))]
        backbone = TorchRunner(model, spec.preprocess, "pyramid", spec.input, names)
        self._run = with_head(backbone.run, bundle.read(bundle.require("head")), host.core_count())

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        return join_batches(self._run(image[None]) for image in np.asarray(batch))

    def close(self) -> None:
        pass


def weights_runner(bundle: Bundle) -> Runner:
    """The model as the bundle's own weights give it."""
    if bundle.model.head_inputs:
        return _WithHead(bundle)
    return TorchRunner.of(source_model(bundle), bundle.model)


def source_model(bundle: Bundle) -> Model:
    """The bundle's model with its untouched FP32 weights."""
    tensors = safetensors.torch.load(bundle.read(bundle.require("weights")))
    return weights.fill(tensors, parse_architecture(bundle.model.architecture))


def folded_model(bundle: Bundle) -> PixelModel:
    """The bundle's model as calibration and the fused program see it: folded, and taking bytes."""
    return folded_backbone(source_model(bundle), bundle.model)
