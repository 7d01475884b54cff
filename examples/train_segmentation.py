"""Train a light segmentation head on frozen Swin-T features, then deploy it. It takes minutes.

python examples/train_segmentation.py FOLDER

The scenes are composed here, from photographs that scikit-image ships, so each mask is exact.
FOLDER gets the scenes, their masks and the bundle.
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn
from torchvision import transforms

import vitforge

# Each class is a photograph that is inside scikit-image's wheel.
CLASSES = ("brick", "grass", "gravel", "chelsea", "coffee")
SIDE, WIDTH = 224, 64
SCENES = {"train": 128, "val": 200}
EPOCHS, BATCH = 12, 8

TRANSFORM = transforms.Compose(
    [
        transforms.Resize((SIDE, SIDE)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def compose_scene(
    photographs: list[Image.Image], random: np.random.Generator
) -> tuple[Image.Image, Image.Image]:
    """Ellipses cut from the photographs, laid over one of them; and each pixel's class."""

    def patch(label: int) -> Image.Image:
        photo = photographs[label].rotate(90 * random.integers(4), expand=True)
        left, top = (int(random.integers(side - SIDE)) for side in photo.size)
        return photo.crop((left, top, left + SIDE, top + SIDE))

    background, *objects = random.permutation(len(CLASSES))[:4].tolist()
    scene, mask = patch(background), Image.new("L", (SIDE, SIDE), background)
    for label in objects:
        centre, radii = random.uniform(0, SIDE, 2), random.uniform(30, 80, 2)
        outline = Image.new("1", (SIDE, SIDE))
        ImageDraw.Draw(outline).ellipse([*(centre - radii), *(centre + radii)], fill=1)
        scene.paste(patch(label), mask=outline)
        mask.paste(label, mask=outline)
    return scene, mask


def write_scenes(folder: Path) -> None:
    photographs = [Image.fromarray(getattr(skimage.data, n)()).convert("RGB") for n in CLASSES]
    random = np.random.default_rng(0)
    for split, count in SCENES.items():
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            scene, mask = compose_scene(photographs, random)
            scene.save(folder / split / "images" / f"{number:03}.png")
            mask.save(folder / split / "masks" / f"{number:03}.png")


class Head(nn.Module):
    """Adds up the four maps at the finest one's size, and gives each place its logits."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WIDTH)) for width in widths
        )
        self.classify = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, len(CLASSES), 1),
        )

    def forward(self, maps: list[torch.Tensor]) -> torch.Tensor:
        size = maps[0].shape[1:3]  # timm's Swin gives [B, H, W, C]
        total = sum(
            F.interpolate(lateral(x).permute(0, 3, 1, 2), size, mode="bilinear")
            for lateral, x in zip(self.laterals, maps, strict=True)
        )
        return self.classify(total)


def train(folder: Path) -> nn.Module:
    name = "swin_tiny_patch4_window7_224.ms_in1k"
    backbone = timm.create_model(name, pretrained=True, features_only=True).eval()
    files = sorted((folder / "images").iterdir())
    images = torch.stack([TRANSFORM(Image.open(file)) for file in files])
    masks = torch.tensor(np.stack([Image.open(folder / "masks" / file.name) for file in files]))
    with torch.no_grad():  # the backbone is frozen, so its maps are computed once
        maps = [torch.cat(each) for each in zip(*map(backbone, images.split(BATCH)), strict=True)]

    torch.manual_seed(0)
    head = Head(backbone.feature_info.channels())
    optimiser = torch.optim.AdamW(head.parameters())
    steps = EPOCHS * len(files) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(files)).split(BATCH):
            logits = F.interpolate(head([x[batch] for x in maps]), SIDE, mode="bilinear")
            loss = F.cross_entropy(logits, masks[batch].long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return nn.Sequential(backbone, head).eval()


def main(folder: Path) -> None:
    write_scenes(folder)
    model = train(folder / "train")
    summary = vitforge.deploy(
        model,
        folder / "bundle",
        task="segmentation",
        classes=CLASSES,
        transform=TRANSFORM,
        images=folder / "train" / "images",
        eval=folder / "val" / "images",
        labels=folder / "val" / "masks",
    )
    print(f"{summary.verdict}: see {folder / 'bundle' / 'report.html'}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
