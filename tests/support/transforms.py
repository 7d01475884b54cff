"""Validation transforms as users write them, with the options that each should equal."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise importing it asks PyPI for news

import albumentations as A
import cv2
import numpy as np
import timm
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from torchvision.transforms import v2

from tests.support.miniatures import MEAN, STD

SIDE = 56
SQUARE = (SIDE, SIDE)
BICUBIC = T.InterpolationMode.BICUBIC
OPENCV = {"resizer": "opencv"}
SQUASH, LETTERBOX = {"preprocess": "squash"}, {"preprocess": "letterbox"}


def pillow(*steps, mean=MEAN, std=STD):
    return T.Compose([*steps, T.ToTensor(), T.Normalize(mean, std)])


def albumentations(*steps):
    return A.Compose([*steps, A.Normalize(), ToTensorV2()])


def tensors(*steps, mean=MEAN, std=STD):
    scale = v2.ToDtype(torch.float32, scale=True)
    return T.Compose([T.PILToTensor(), *steps, scale, T.Normalize(mean, std)])


def yolo(image):
    gain = min(SIDE / image.height, SIDE / image.width)
    width, height = round(image.width * gain), round(image.height * gain)
    across, down = (SIDE - width) / 2, (SIDE - height) / 2
    edges = [round(half + nudge) for half in (down, across) for nudge in (-0.1, 0.1)]
    resized = cv2.resize(np.array(image), (width, height))
    return cv2.copyMakeBorder(resized, *edges, cv2.BORDER_CONSTANT, value=(114,) * 3) / 255


def top_left(image):
    gain, canvas = SIDE / max(image.size), Image.new("RGB", SQUARE, (9, 80, 200))
    canvas.paste(image.resize([int(side * gain) for side in image.size], Image.LANCZOS))
    return canvas


def square_pad(image):
    return ImageOps.expand(image, tuple((max(image.size) - side) // 2 for side in image.size))


def bgr(image):
    resized = cv2.resize(np.array(image)[..., ::-1], SQUARE, interpolation=cv2.INTER_AREA)
    return (resized.astype(np.float32) - (103.53, 116.28, 123.675)) / 57.375


TRANSFORMS = {
    "squash": (pillow(T.Resize(SQUARE)), SQUASH),
    "timm": (
        timm.data.create_transform(SIDE, crop_pct=0.9, interpolation="bicubic"),
        {"preprocess": "timm"},
    ),
    "timm border": (
        timm.data.create_transform(SIDE, crop_pct=0.875, crop_mode="border"),
        LETTERBOX
        | {"resize": 64, "interpolation": "bilinear", "fill": (124, 116, 104)}
        | {"rounding": "timm", "placement": "floor"},
    ),
    "torchvision": (
        pillow(T.Resize(58, BICUBIC), T.CenterCrop(SIDE)),
        {"preprocess": "torchvision"},
    ),
    "microsoft": (pillow(T.Resize(64, BICUBIC), T.CenterCrop(SIDE)), {"preprocess": "microsoft"}),
    "crop": (pillow(T.Resize(64), T.CenterCrop(SIDE)), {"preprocess": "crop"}),
    "squash then crop": (
        pillow(T.Resize((64, 72)), T.CenterCrop(SIDE), mean=(0.5,) * 3, std=(0.5,) * 3),
        SQUASH | {"resize": (64, 72), "mean": 0.5, "std": 0.5},
    ),
    "ImageOps.pad": (pillow(lambda image: ImageOps.pad(image, SQUARE)), LETTERBOX),
    "top left": (
        pillow(top_left),
        LETTERBOX
        | {"interpolation": "lanczos", "fill": "9,80,200"}
        | {"rounding": "truncate", "placement": "corner"},
    ),
    "pad first": (
        pillow(square_pad, T.Resize(SQUARE)),
        LETTERBOX | {"pad_first": True, "placement": "equal"},
    ),
    "opencv squash": (albumentations(A.Resize(*SQUARE)), SQUASH | OPENCV),
    "opencv crop": (
        albumentations(A.SmallestMaxSize(64, interpolation=cv2.INTER_CUBIC), A.CenterCrop(*SQUARE)),
        {"preprocess": "microsoft"} | OPENCV,
    ),
    "opencv letterbox": (
        albumentations(A.LongestMaxSize(SIDE), A.PadIfNeeded(*SQUARE)),
        LETTERBOX | OPENCV,
    ),
    "reflected letterbox": (
        albumentations(
            A.LongestMaxSize(SIDE), A.PadIfNeeded(*SQUARE, border_mode=cv2.BORDER_REFLECT_101)
        ),
        LETTERBOX | OPENCV | {"fill": "reflect"},
    ),
    "yolo": (yolo, LETTERBOX | OPENCV | {"fill": 114, "mean": 0, "std": 1}),
    "bgr": (
        bgr,
        SQUASH
        | OPENCV
        | {"channels": "bgr", "interpolation": "area", "mean": MEAN[::-1], "std": 0.225},
    ),
    "grey": (
        pillow(T.Grayscale(), T.Resize(SQUARE), mean=[0.5], std=[0.5]),
        SQUASH | {"channels": "grey", "mean": 0.5, "std": 0.5},
    ),
    "grey last": (
        albumentations(A.Resize(*SQUARE), A.ToGray(p=1)),
        SQUASH | OPENCV | {"channels": "grey", "grey_last": True},
    ),
    "grey tensors": (
        tensors(v2.Grayscale(3), v2.Resize(SQUARE)),
        SQUASH | {"channels": "grey", "resizer": "torchvision-v2"},
    ),
    **{
        f"{name} {mode.value} antialias={antialias}": (
            tensors(library.Resize(64, mode, antialias=antialias), T.CenterCrop(SIDE)),
            {"preprocess": "microsoft", "resizer": f"torchvision-{name}"}
            | {"interpolation": mode.value, "antialias": antialias},
        )
        for name, library in (("v1", T), ("v2", v2))
        for mode in (T.InterpolationMode.BILINEAR, BICUBIC)
        for antialias in (True, False)
    },
}
