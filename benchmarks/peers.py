"""What users would run without vitforge: the plain PyTorch model, and its stock ONNX export."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn

from vitforge import host
from vitforge.bundle import Bundle
from vitforge.graphs import OPSET
from vitforge.models import CATALOGUE, Swin
from vitforge.models.pixels import PixelModel
from vitforge.models.reference import source_model
from vitforge.names import INPUT, OUTPUT


def plain_model(bundle: Bundle) -> nn.Module:
    """timm's model with the bundle's weights; ours where timm has none, as for EPVT."""
    ours, variant = source_model(bundle), CATALOGUE.get(bundle.model.name)
    if variant is None or variant.timm_name is None:
        return ours
    sized = {"img_size": ours.config.size} if isinstance(ours, Swin) else {}
    theirs = timm.create_model(variant.timm_name, num_classes=ours.config.num_classes, **sized)
    weights = ours.state_dict()
    theirs.load_state_dict({n: weights[n].reshape(t.shape) for n, t in theirs.state_dict().items()})
    return theirs.eval()


def transform(bundle: Bundle) -> Callable[[Image.Image], torch.Tensor]:
    recipe = bundle.model.preprocess
    return timm.data.create_transform(
        (3, *recipe.size),
        interpolation=recipe.interpolation,
        crop_pct=recipe.size[0] / (recipe.resize[0] + 0.5),
        mean=recipe.mean,
        std=recipe.std,
    )


class _Files(torch.utils.data.Dataset):
    def __init__(self, files: Sequence[Path], bundle: Bundle) -> None:
        self._files, self._transform = files, transform(bundle)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._transform(Image.open(self._files[index]).convert("RGB"))


def dataloader_loop(
    bundle: Bundle, files: Sequence[Path], batch: int, device: str
) -> Callable[[], list]:
    """Files to top-5 classes, with a worker a core; on a GPU, in FP16 from pinned memory."""
    on_gpu = device == "cuda"
    dtype = torch.half if on_gpu else torch.float
    model = plain_model(bundle).to(device, dtype)
    loader = torch.utils.data.DataLoader(
        _Files(files, bundle), batch, num_workers=host.core_count(), pin_memory=on_gpu
    )

    @torch.inference_mode()
    def loop() -> list:
        outputs = (model(x.to(device, non_blocking=True).to(dtype)) for x in loader)
        return torch.cat([logits.softmax(1).topk(5).indices for logits in outputs]).tolist()

    return loop


class _HalfPixelModel(PixelModel):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model((images.half().permute(0, 3, 1, 2) - self.offset) * self.gain).float()


def from_pixels(bundle: Bundle, half: bool = False, plain: nn.Module | None = None) -> nn.Module:
    """The plain model, or `plain`, behind the same input and output as our engines."""
    preprocess = bundle.model.preprocess
    wrapper = _HalfPixelModel if half else PixelModel
    model = wrapper(plain or plain_model(bundle), preprocess.mean, preprocess.std).eval()
    return model.half() if half else model


def stock_export(
    bundle: Bundle, path: Path, half: bool = False, plain: nn.Module | None = None
) -> bytes:
    """torch.onnx.export with its defaults and a dynamic batch. Kept at `path` for next time."""
    if not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                from_pixels(bundle, half, plain),
                (torch.zeros(bundle.model.input_shape(2), dtype=torch.uint8),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=[{0: "batch"}],
                opset_version=OPSET,
                verbose=False,
            )
        program.save(partial := path.with_suffix(".partial.onnx"), external_data=False)
        partial.rename(path)
    return path.read_bytes()
