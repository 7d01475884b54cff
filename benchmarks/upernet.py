"""UperNet on Swin-T for ADE20K at 512x512, as transformers builds it."""

from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from vitforge.data.folders import find_images
from vitforge.data.preprocess import Preprocess

NAME = "upernet_swin_tiny"
BACKBONE = "microsoft/swin-tiny-patch4-window7-224"
SIZE, CLASSES = (512, 512), 150


def save_with_random_head(folder: Path, images: Path) -> None:
    """The backbone is trained. The head's batch norms get their statistics from two images."""
    if folder.exists():
        return
    stages = [f"stage{number}" for number in range(1, 5)]
    backbone = transformers.SwinConfig.from_pretrained(BACKBONE, out_features=stages)
    config = transformers.UperNetConfig(backbone_config=backbone, num_labels=CLASSES)
    torch.manual_seed(0)
    model = transformers.UperNetForSemanticSegmentation(config).eval()
    trained = transformers.SwinBackbone.from_pretrained(BACKBONE, out_features=stages)
    model.backbone.load_state_dict(trained.state_dict())

    recipe = Preprocess(SIZE, SIZE, "squash", "bilinear")
    pixels = torch.stack([torch.tensor(recipe(file)) for file in find_images(images)[:2]])
    for layer in model.decode_head.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(recipe.normalise(pixels.numpy())))
    model.save_pretrained(folder)
    transformers.SegformerImageProcessor(size=SIZE[0]).save_pretrained(folder)


class PlainUperNet(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        # torch.onnx.export fails on the backbone's default attention, which is SDPA.
        self.model = transformers.UperNetForSemanticSegmentation.from_pretrained(
            folder, attn_implementation="eager"
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits
