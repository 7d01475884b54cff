"""Make a picture with transparency opaque."""

from PIL import Image, ImageChops, ImageColor, ImageStat

from vitforge.errors import InputError

# The background that keeps whatever colours the file stores under its transparent pixels.
STORED = "stored"
# Two 8-bit values this close look alike.
_ALIKE = 32
# A smaller transparent share than this is a border or rounded corners, not a background.
_MIN_BACKGROUND = 0.1


def check_background(background: str) -> None:
    try:
        if background != STORED:
            ImageColor.getrgb(background)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"The background {background!r} is not a colour. "
            f"Use a name such as white, a code such as '#808080', or {STORED}."
        ) from error


def opaque_rgb(image: Image.Image, background: str | None) -> Image.Image:
    """With no `background`, the stored colours are kept unless that would erase the picture."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    colours, alpha = image.convert("RGB"), image.getchannel("A")
    if background not in (None, STORED):
        return Image.composite(colours, Image.new("RGB", image.size, background), alpha)
    if background is None and _is_drawn_in_alpha(colours, alpha):
        raise ValueError(
            "what it shows has the colour that is stored under its transparent parts, so it would "
            "vanish without them. Export the bundle with --background COLOUR, such as white, or "
            f"with --background {STORED} to ignore transparency."
        )
    return colours


def _is_drawn_in_alpha(colours: Image.Image, alpha: Image.Image) -> bool:
    """Whether most of what is visible has the one colour that fills the transparent parts."""
    ((clearest, most_opaque),) = ImageStat.Stat(alpha).extrema
    if most_opaque - clearest <= _ALIKE:
        return False
    hidden = alpha.point(lambda value: 255 * (2 * value < clearest + most_opaque))
    under = ImageStat.Stat(colours, hidden)
    difference = ImageChops.difference(colours, Image.new("RGB", colours.size, tuple(under.median)))
    stands_out = difference.point(lambda value: 255 * (value > _ALIKE)).convert("L")

    def share_alike(mask: Image.Image) -> float:
        counts = stands_out.histogram(mask)
        return counts[0] / sum(counts)

    is_background = under.count[0] >= _MIN_BACKGROUND * colours.width * colours.height
    return stands_out.getbbox() is None or (
        is_background and share_alike(hidden) > 0.9 and share_alike(ImageChops.invert(hidden)) > 0.5
    )
