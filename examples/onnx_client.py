"""Classify a picture without vitforge: python examples/onnx_client.py BUNDLE/fp32.onnx IMAGE"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
about, image = session.get_modelmeta().custom_metadata_map, Image.open(sys.argv[2])
recipe, kind = json.loads(about["preprocess"]), (about["task"], about["input"], about["scores"])
(h, w), (rows, columns), fit = recipe["size"], recipe["resize"], recipe["fit"]
# Any other key is a step that this client lacks. The graph applies the mean and std itself.
extra = recipe.keys() - {"size", "resize", "fit", "interpolation", "crop_offset", "mean", "std"}
is_plain = not extra and (fit == "squash" or (fit == "cover" and rows == columns))
is_opaque = image.mode in ("RGB", "L") and not image.has_transparency_data
if not (is_plain and is_opaque and kind == ("classification", "uint8", "raw")):
    sys.exit(f"This client cannot follow {kind} {recipe} on a {image.mode} image. Use vitforge.")
image, short = ImageOps.exif_transpose(image).convert("RGB"), min(image.size)
size = (columns, rows) if fit == "squash" else tuple(side * rows // short for side in image.size)
image = image.resize(size, Image.Resampling[recipe["interpolation"].upper()])
x, y = map(round if recipe["crop_offset"] == "round" else int, np.subtract(size, (w, h)) / 2)
(logits,) = session.run(["logits"], {"images": np.asarray(image)[None, y : y + h, x : x + w]})[0]
print(json.loads(about["labels"])[logits.argmax()], 1 / np.exp(logits - logits.max()).sum())
