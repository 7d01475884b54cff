"""Give a folder's images their label masks, which are PNGs named like them in another folder."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitforge.data.decoding import MAX_PIXELS, orientation, read_file, read_header
from vitforge.data.folders import ImageFile, MaskFile, find_images, walk_images
from vitforge.data.image_names import ImageNames, as_typed
from vitforge.data.labels import folder_of, warn_of_unlabelled
from vitforge.data.masks import Mask
from vitforge.errors import ImageError, InputError
from vitforge.options import LabelOptions

log = logging.getLogger(__name__)

# This many masks are read before any work, so that a wrong format stops the command at once.
CHECKED_AT_ONCE = 256
_WHITE, _VALUES = 255, 1 << 16
# The EXIF orientations that swap a picture's width and height.
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class MaskNumbering:
    """With `reduce_labels`, 0 is unlabelled as well as `ignore_index`, and classes count from 1."""

    classes: int
    ignore_index: int
    reduce_labels: bool


def images_with_masks(
    root: Path, numbering: MaskNumbering, folder: Path | None, options: LabelOptions
) -> list[ImageFile]:
    """Every image under `root` but the masks themselves. Those with no mask are unlabelled."""
    if options != LabelOptions():
        raise InputError(
            "Masks have no columns or class folders. Drop the options that read those."
        )
    paths = find_images(root)
    if folder is None:
        return [ImageFile(path) for path in paths]
    masks = sorted(path for path in walk_images(folder) if path.suffix.lower() == ".png")
    if not folder.is_dir() or not masks:
        raise InputError(
            f"{folder} is not a folder of PNG masks. For segmentation, --labels names a folder "
            "with a palette or grey PNG for each image, named like it."
        )
    if not root.resolve().is_relative_to(folder.resolve()) or root.samefile(folder):
        real = {mask.resolve() for mask in masks}
        paths = [path for path in paths if path.resolve() not in real]
    else:  # the images are in a subfolder of the masks' folder
        masks = [mask for mask in masks if not mask.resolve().is_relative_to(root.resolve())]
    pairs = _paired(paths, folder_of(root), ImageNames(masks, folder))
    warn_of_unlabelled(len(pairs), len(paths), root)

    checked = list(pairs.items())[:: -(-len(pairs) // CHECKED_AT_ONCE)]
    is_white = numbering.classes == 2 and _are_black_and_white([mask for _, mask in checked])
    if is_white := is_white and not numbering.reduce_labels:
        log.info("The masks in %s are black and white: reading white as class 1.", folder)
    for image, mask in checked:
        read_mask(MaskFile(mask, is_white), image, numbering)
    targets = {image: MaskFile(mask, is_white) for image, mask in pairs.items()}
    return [ImageFile(path, target=targets.get(path)) for path in paths]


def read_mask(file: MaskFile, image: Path, numbering: MaskNumbering) -> Mask:
    """The class of each pixel of `image`. An unlabelled one has the value `numbering.classes`."""
    values, classes = _stored_values(file.path), numbering.classes
    _require_same_size(file.path, values, image)
    invalid, first = classes + 1, int(numbering.reduce_labels)
    meanings = np.full(_VALUES, invalid, np.min_scalar_type(invalid))
    meanings[first : first + classes] = np.arange(classes)
    meanings[:first] = meanings[numbering.ignore_index] = classes
    if file.white_is_class:
        meanings[:2], meanings[_WHITE] = (0, invalid), 1
    mask = meanings[values]
    if mask.max() < invalid:
        return mask
    value = values.flat[mask.argmax()]
    if file.white_is_class:
        raise InputError(
            f"{file.path} holds {value}, but other masks hold only 0 and 255. Mend it."
        )
    remedy = "Mend the mask, or give that value to deploy as --ignore-index"
    if value == classes and not first:
        remedy = "If classes count from 1 and 0 is unlabelled, deploy with --reduce-labels"
    raise InputError(
        f"{file.path} holds the value {value}, but the classes run from {first} to "
        f"{first + classes - 1}, and {numbering.ignore_index} is unlabelled. {remedy}."
    )


def _paired(images: list[Path], root: Path, masks: ImageNames) -> dict[Path, Path]:
    """A mask is at the image's own place in its folder, or else the only one with its name."""
    owners: dict[Path, Path] = {}
    for image in images:
        relative = image.relative_to(root).with_suffix(".png")
        found = masks.find(as_typed(relative.as_posix())) or masks.find(as_typed(image.stem))
        if len(found) > 1:
            raise InputError(
                f"Both {found[0]} and {found[1]} could be the mask of {image}. "
                "Give the masks the same subfolders as the images."
            )
        if found and owners.setdefault(found[0], image) != image:
            raise InputError(
                f"{found[0]} could be the mask of {owners[found[0]]} or of {image}. "
                "Rename one, or give the masks the same subfolders as the images."
            )
    if not owners:
        raise InputError(
            f"No mask in {masks.root} is named like an image in {root}. The mask of photo.jpg is "
            "photo.png; if the images are PNGs too, keep the two in different folders."
        )
    return {image: mask for mask, image in owners.items()}


def _are_black_and_white(masks: list[Path]) -> bool:
    """255 usually marks unlabelled pixels, but not in a set where no pixel is class 1."""
    has_white = False
    for values in map(_stored_values, masks):
        if ((values != 0) & (values != _WHITE)).any():
            return False
        has_white |= bool(values.any())
    return has_white


def _stored_values(path: Path) -> NDArray[np.uint8 | np.uint16]:
    image = read_header(read_file(path, str(path)), MAX_PIXELS)
    if image.format != "PNG":
        raise InputError(f"{path} is really a {image.format} file. Save each mask as a PNG.")
    try:
        ImageOps.exif_transpose(image, in_place=True)
        values = np.asarray(image.convert("RGB") if image.mode in ("LA", "RGBA") else image)
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise InputError(f"The mask {path} cannot be decoded: {error}") from error
    if values.ndim == 2:
        # Pillow's booleans are 255 in memory, so they are converted and not just viewed.
        return values.astype(np.uint8) if values.dtype == bool else values
    if (values != values[..., :1]).any():
        raise InputError(
            f"{path} is a colour picture, and colours do not say which class they mean. Save each "
            "mask as a palette or grey PNG whose values are class indices."
        )
    return values[..., 0]


def _require_same_size(mask: Path, values: NDArray[np.uint8 | np.uint16], image: Path) -> None:
    try:
        header: Image.Image = read_header(read_file(image, str(image)), MAX_PIXELS)
    except ImageError:
        return  # it is named and left out when it is decoded
    is_turned = orientation(header) in _SIDEWAYS
    width, height = reversed(header.size) if is_turned else header.size
    if values.shape != (height, width):
        raise InputError(
            f"{mask} is {values.shape[1]}x{values.shape[0]}, but {image} is {width}x{height}"
            f"{' once its EXIF orientation is applied' * is_turned}. Give a mask of that size."
        )
