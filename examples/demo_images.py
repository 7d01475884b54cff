"""Write crops of the photographs that scikit-image ships, for `make demo`.

python examples/demo_images.py FOLDER
"""

import itertools
import sys
from pathlib import Path

import skimage.data
from PIL import Image

# Those inside the wheel: the rest of skimage.data is fetched from the network.
PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "brick", "grass")
CROP = 0.7
# A quarter of the crops calibrate. INT8 needs 200 of the rest, and its 98% agreement is a fairer
# test with more.
STEPS = 7


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in PHOTOGRAPHS:
        photo = Image.fromarray(getattr(skimage.data, name)())
        for across, down in itertools.product(range(STEPS), repeat=2):
            left, top = (step * (1 - CROP) / (STEPS - 1) for step in (across, down))
            box = (left, top, left + CROP, top + CROP)
            crop = photo.crop([edge * side for edge, side in zip(box, photo.size * 2, strict=True)])
            crop.save(folder / f"{name}-{down}{across}.png")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
