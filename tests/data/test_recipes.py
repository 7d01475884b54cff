"""Each recipe equals its library's pixels, whether it is stated or found from a transform."""

import sys
from functools import cache

import numpy as np
import pytest
import torchvision.transforms as T
import transformers
from PIL import Image, ImageOps

from tests.support.miniatures import small_swin
from tests.support.transforms import SQUARE, TRANSFORMS, A, albumentations, pillow
from vitforge.cli.arguments import make_parser
from vitforge.data.preprocess import Preprocess
from vitforge.data.recipe_options import as_flags, options_for
from vitforge.data.transform_recipe import recipe_of_transform
from vitforge.data.transforms import apply_transform
from vitforge.errors import InputError, UnavailableError
from vitforge.models.loading.metadata import Metadata
from vitforge.models.loading.recipes import choose_preprocess
from vitforge.options import ExportOptions


@cache
def pictures():
    random = np.random.default_rng(0)
    # At 112 and 160 wide, many heights scale to a side that ends in a half.
    shapes = [(n, 112) for n in range(57, 73, 2)] + [(160, n) for n in range(90, 160, 20)]
    shapes += [(56, 56), (20, 31), *random.integers(40, 300, (16, 2))]
    return [Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes]


def stated(**options):
    facts = {"is_stock": False, "is_live": False, "run": None}
    config = small_swin(depths=(1,), heads=(1,)).config
    return choose_preprocess("timm", config, Metadata(), ExportOptions(**options), **facts)


def assert_same_pixels(recipe, transform):
    for picture in pictures():
        ours = recipe.normalise(recipe(picture)[None])[0]
        levels = np.abs(ours - apply_transform(transform, picture)) * 255 * min(recipe.std)
        if recipe.resizer == "torchvision-v1":  # its float sums may round a half either way
            assert levels.max() < 1.01 and np.mean(levels > 0.001) < 0.003, picture.size
        else:
            assert levels.max() < 0.001, picture.size


@pytest.mark.parametrize("name", TRANSFORMS)
def test_options_give_the_librarys_pixels(name):
    transform, options = TRANSFORMS[name]
    assert_same_pixels(recipe := stated(**options), transform)
    typed = as_flags(options_for(recipe)).replace("'", "").split()
    parsed = vars(make_parser().parse_args(["export", *typed, "MODEL", "-o", "b"]))
    assert stated(**{name: parsed[name] for name in options_for(recipe)}) == recipe


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_found(name):
    transform, options = TRANSFORMS[name]
    if options.get("resizer") == "torchvision-v1":
        with pytest.raises(
            InputError, match=r"resizes in floating point.*accept `--preprocess crop"
        ):
            recipe_of_transform(transform, {})
        return
    assert_same_pixels(found := recipe_of_transform(transform, {}), transform)
    assert (found.mean, found.std) == (stated(**options).mean, stated(**options).std)


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessor(size={"height": 64, "width": 96}),
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
        lambda: transformers.CLIPImageProcessorPil(size=70, crop_size=64),
    ],
)
def test_a_processor_is_found(processor):
    assert_same_pixels(recipe_of_transform(processor(), {}), processor())


@pytest.mark.parametrize(
    ("transform", "named"),
    [
        (pillow(T.Resize(SQUARE), T.RandomHorizontalFlip()), "is random"),
        (albumentations(A.Resize(*SQUARE), A.HorizontalFlip(p=0.3)), "is random"),
        (pillow(T.Resize(64)), "depends on the picture"),
        (T.Resize(SQUARE), "ToTensor"),
        (T.Compose([T.ToTensor(), T.Resize(SQUARE)]), "between the 256 levels.*squash"),
        (pillow(T.Resize(SQUARE), ImageOps.mirror), "No recipe"),
        (pillow(T.Resize(SQUARE), ImageOps.equalize), "No recipe"),
        (pillow(T.Resize(SQUARE), ImageOps.invert), "fixed mean and std"),
        (pillow(T.CenterCrop(SQUARE)), "No recipe"),
        (lambda image, label: image, "cannot be called"),
    ],
)
def test_a_transform_that_no_recipe_equals_is_refused(transform, named):
    with pytest.raises(InputError, match=named):
        recipe_of_transform(transform, {})


def test_options_may_not_contradict_a_transform():
    transform, options = TRANSFORMS["squash"]
    assert stated(transform=transform, **options) == stated(**options)
    with pytest.raises(InputError, match="agrees with the other options"):
        stated(transform=transform, preprocess="letterbox")


def test_geometry_says_where_a_letterboxed_picture_is():
    recipe = stated(preprocess="letterbox", resizer="opencv")
    assert recipe.geometry((112, 62)) == (31, 56, -12, 0)
    assert np.flatnonzero(recipe(Image.new("RGB", (112, 62), "white"))[:, 0, 0])[0] == 12


@pytest.mark.parametrize("name", ["opencv crop", "pad first", "reflected letterbox"])
def test_a_thin_picture_is_never_blown_up(name):
    assert stated(**TRANSFORMS[name][1])(Image.new("RGB", (900_000, 1))).shape == (*SQUARE, 3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"fill": 114}, "no effect without --preprocess letterbox"),
        ({"preprocess": "letterbox", "fill": 300}, "0 to 255"),
        ({"interpolation": "area"}, "another --resizer"),
        ({"antialias": False}, "tensor resizers"),
        ({"mean": (0.5, 0.5)}, "3 numbers"),
    ],
)
def test_options_that_do_not_go_together(options, named):
    with pytest.raises(InputError, match=named):
        stated(**{"preprocess": "squash"} | options)


def test_one_number_serves_for_a_mean():
    parsed = make_parser().parse_args(["export", "--mean", ".4", "MODEL", "-o", "b", "--std", "1"])
    assert (parsed.mean, parsed.std, parsed.model) == ([0.4] * 3, [1] * 3, "MODEL")


def test_the_released_recipes_set_no_new_field():
    assert stated(preprocess="timm", resizer="pillow", channels="rgb") == Preprocess(
        SQUARE, (62, 62)
    )


def test_missing_opencv_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UnavailableError, match=r"\[opencv\]"):
        stated(preprocess="squash", resizer="opencv")
    assert recipe_of_transform(TRANSFORMS["ImageOps.pad"][0], {}).fit == "letterbox"
