"""The PyTorch model as a Runner: what every engine is judged against."""

import copy

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from vitforge.bundle import Bundle, ModelSpec
from vitforge.data.preprocess import Preprocess
from vitforge.engines.runner import Batch
from vitforge.models.base import Model
from vitforge.models.catalogue import parse_architecture
from vitforge.models.loading import weights
from vitforge.models.pixels import PixelModel, as_tuple, folded
from vitforge.names import output_names
from vitforge.outputs import Outputs, join_batches

# Larger batches fall out of the CPU's cache, and take longer per image.
_CHUNK = 4


class TorchRunner:
    """Runs a copy of `module` on the CPU in FP32, where no TF32 or autocast setting reaches it."""

    def __init__(
        self,
        module: nn.Module,
        preprocess: Preprocess,
        output: str = "logits",
        input: str = "uint8",
    ) -> None:
        copied = copy.deepcopy(module).to("cpu", torch.float32)
        self._model = PixelModel(copied, preprocess.mean, preprocess.std, output, input).eval()

    @classmethod
    def of(cls, module: nn.Module, spec: ModelSpec) -> "TorchRunner":
        return cls(module, spec.preprocess, spec.output, spec.input)

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            chunks = torch.tensor(np.asarray(batch)).split(_CHUNK)
            return join_batches(self._named(as_tuple(self._model(chunk))) for chunk in chunks)

    def close(self) -> None:
        pass

    def _named(self, results: tuple[Tensor, ...]) -> Outputs:
        output = self._model.output
        names = output_names(output, len(results))
        return {name: result.numpy() for name, result in zip(names, results, strict=True)}


def source_model(bundle: Bundle) -> Model:
    """The bundle's model with its untouched FP32 weights."""
    tensors = safetensors.torch.load(bundle.read(bundle.require("weights")))
    return weights.fill(tensors, parse_architecture(bundle.model.architecture))


def folded_model(bundle: Bundle) -> PixelModel:
    """The bundle's model as calibration and the fused program see it: folded, and taking bytes."""
    spec = bundle.model
    return folded(source_model(bundle), spec.preprocess.mean, spec.preprocess.std, spec.output)
