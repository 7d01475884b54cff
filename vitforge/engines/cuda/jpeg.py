"""Decode JPEGs with nvJPEG, through TorchCodec, and resize, crop and pad them on the GPU."""

from collections.abc import Sequence
from functools import cached_property

import torch
from PIL import ImageColor
from torch.nn.functional import interpolate
from torchcodec.decoders import decode_jpeg

from vitforge.data.decoding import Encoded
from vitforge.data.preprocess import Preprocess
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.runner import Batch
from vitforge.errors import ImageError


class JpegDecoder:
    """On the device `cpu` the same steps run through libjpeg-turbo, as the tests do."""

    def __init__(self, preprocess: Preprocess, device: str) -> None:
        self._preprocess, self._device = preprocess, torch.device(device)

    @cached_property
    def _fill(self) -> torch.Tensor:
        colour = ImageColor.getrgb(self._preprocess.fill or "black")
        return torch.tensor(colour, dtype=torch.uint8, device=self._device)

    @torch.inference_mode()
    def __call__(self, jpegs: Sequence[Encoded]) -> Batch:
        try:
            images = decode_jpeg([jpeg.data for jpeg in jpegs], mode="RGB", device=self._device)
            batch = torch.stack([self._fit(image) for image in images])
        except RuntimeError as error:
            raise ImageError(f"A JPEG cannot be decoded on {self._device}: {error}") from error
        return DeviceArray.of(batch) if batch.is_cuda else batch.numpy()

    def _fit(self, image: torch.Tensor) -> torch.Tensor:
        """uint8 [3, h, w] -> uint8 [H, W, 3]."""
        height, width = self._preprocess.size
        rows, columns, top, left = self._preprocess.geometry((image.shape[2], image.shape[1]))
        # Like Pillow, one axis at a time and back to 8 bits after each (Pillow 13 may take the
        # other axis first). Only with antialias does torch use Pillow's filters.
        mode, x = self._preprocess.interpolation, image[None].float()
        x = interpolate(x, (x.shape[2], columns), mode=mode, antialias=True)
        x = _to_levels(x[..., max(left, 0) : left + width])
        x = interpolate(x, (rows, x.shape[3]), mode=mode, antialias=True)
        x = _to_levels(x[0, :, max(top, 0) : top + height]).to(torch.uint8).permute(1, 2, 0)
        if x.shape[:2] != (height, width):
            canvas, top, left = self._fill.repeat(height, width, 1), max(-top, 0), max(-left, 0)
            canvas[top : top + x.shape[0], left : left + x.shape[1]] = x
            x = canvas
        return x.flip(2) if self._preprocess.channels == "bgr" else x


def _to_levels(x: torch.Tensor) -> torch.Tensor:
    return (x + 0.5).floor_().clamp_(0, 255)  # Pillow rounds halves up, and torch to even
