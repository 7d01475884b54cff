"""Every field of metadata that changes the answer is followed, or is named in an error."""

import json
from argparse import Namespace

import cv2
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.models.loading.checkpoints import (
    SWIN,
    as_openmmlab,
    read,
    read_as_stated,
    saved,
    timm_swin,
    transformers_swin,
)
from vitforge.data.probes import make_probes
from vitforge.errors import InputError
from vitforge.models.loading.metadata.processors import DEFAULTS

PICTURE = Image.fromarray(make_probes((301, 402), 1)[0])
ONE_SHAPE = [kind for kind in DEFAULTS if not kind.startswith(("Mask", "Deformable"))]
NAMES = ("gnu", "ant", "eel", "bee", "fox", "cat", "dog")
INDICES = {name: NAMES.index(name) for name in sorted(NAMES)}
CROPPING = (
    "dict(type='ResizeEdge', scale=256, backend='pillow', interpolation='bicubic'), "
    "dict(type='CenterCrop', crop_size=224)"
)


@pytest.fixture(scope="module")
def swin():
    return timm_swin()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers_swin().save_pretrained(path := tmp_path_factory.mktemp("hub"))
    return path


def with_processor(folder, kind, **settings):
    stated = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return folder


def pixels_of(source):
    preprocess = source.spec.preprocess
    return preprocess.normalise(preprocess(PICTURE)[None])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ONE_SHAPE),
        *((kind, {"size": 240}) for kind in ONE_SHAPE if kind != "Siglip"),
        ("Mask2Former", {"size": {"height": 224, "width": 250}}),
        ("MaskFormer", {"size": {"height": 224, "width": 250}, "size_divisor": 0}),
        ("DeformableDetr", {"size": {"height": 224, "width": 250}, "do_pad": True}),
        ("ConvNext", {"size": 224, "crop_pct": 0.9}),
        ("ViT", {"image_mean": 0.4, "image_std": 0.2, "crop_pct": 0.5}),
        ("DeiT", {"size": {"height": 256, "width": 320}}),
        ("CLIP", {"size": 288, "crop_size": {"height": 224, "width": 256}}),
    ],
)
def test_pixels_are_the_processors_own(folder, kind, settings):
    ours = pixels_of(read(with_processor(folder, kind, **settings)))
    theirs = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    np.testing.assert_allclose(ours, theirs(PICTURE, return_tensors="np").pixel_values, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("Levit", {}, "LevitImageProcessor"),
        ("ViT", {"do_resize": False}, "do_resize"),
        ("ViT", {"size": {"shortest_edge": 224, "longest_edge": 300}}, "longest_edge"),
        ("CLIP", {"do_center_crop": False}, "shortest_edge"),
        ("Mask2Former", {}, "shortest_edge.*--size H W.*--preprocess"),
        ("DeformableDetr", {"do_pad": True}, "shortest_edge.*--size H W.*--preprocess"),
    ],
)
def test_processor_that_cannot_be_followed_needs_options(folder, kind, settings, named):
    with pytest.raises(InputError, match=f"{named}.*--resize or --crop"):
        read_as_stated(with_processor(folder, kind, **settings))
    options = {"resize": 240, "interpolation": "box", "mean": (0.5,) * 3, "std": (0.5,) * 3}
    assert read_as_stated(folder, size=(224, 224), **options).spec.preprocess.resize == (240, 240)


def openmmlab(
    tmp_path, model, steps=CROPPING, rgb=True, backbone="", head="LinearClsHead", more=""
):
    config = f"""
data_preprocessor = dict(mean=[51, 102, 153], std=[25.5, 51, 76.5], to_rgb={rgb})
model = dict(backbone=dict(type='SwinTransformer', {backbone}), head=dict(type='{head}'))
steps = [dict(type='LoadImageFromFile'), {steps}, dict(type='PackInputs')]
test_dataloader = dict(dataset=dict(pipeline=steps))
{more}"""
    return saved(
        tmp_path, {"meta": {"cfg": config}, "state_dict": as_openmmlab(model.state_dict())}
    )


@pytest.mark.parametrize("rgb", [True, False])
def test_openmmlab_colours_and_size_are_followed(tmp_path, rgb):
    # timm computes what OpenMMLab does only while every map is larger than a window.
    theirs = timm_swin(img_size=(672, 448))
    steps = "dict(type='Resize', scale=(448, 672), backend='pillow')"
    source = read(openmmlab(tmp_path, theirs, steps, rgb, "img_size=(672, 448)"))
    pixels = np.array(PICTURE.resize((448, 672), Image.BILINEAR))[..., :: 1 if rgb else -1]
    images = torch.tensor((pixels - [51, 102, 153]) / [25.5, 51, 76.5]).float().permute(2, 0, 1)
    ours = source.model(torch.from_numpy(pixels_of(source)))
    torch.testing.assert_close(ours, theirs(images[None]), atol=1e-4, rtol=0)


def test_openmmlab_resizes_with_opencv_unless_told_otherwise(tmp_path, swin):
    steps = "dict(type='ResizeEdge', scale=256), dict(type='CenterCrop', crop_size=224)"
    ours = read_as_stated(openmmlab(tmp_path, swin, steps)).spec.preprocess(PICTURE)
    assert np.array_equal(ours, cv2.resize(np.array(PICTURE), (341, 256))[16:240, 58:282])


def test_mmcls_pipeline_is_followed(tmp_path, swin):
    steps = (
        "dict(type='Resize', size=(288, -1), backend='pillow'), "
        "dict(type='CenterCrop', crop_size=224), dict(type='Normalize', mean=[0], std=[255])"
    )
    found = read(openmmlab(tmp_path, swin, steps)).spec.preprocess
    assert (found.resize, found.fit, found.std) == ((288, 288), "cover", (1, 1, 1))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"steps": f"{CROPPING}, dict(type='Equalize')"}, "Equalize"),
        ({"backbone": "stage_cfgs=dict(block_cfgs=dict(act_cfg=dict(type='ReLU')))"}, "act_cfg"),
        ({"head": "ArcFaceClsHead"}, "ArcFaceClsHead"),
        ({"more": "data_preprocessor['to_rgb'] = False"}, "never run"),
    ],
)
def test_openmmlab_setting_that_cannot_be_followed_is_named(tmp_path, swin, changes, named):
    with pytest.raises(InputError, match=named):
        read_as_stated(openmmlab(tmp_path, swin, **changes))


def test_openmmlab_config_is_not_run(tmp_path, swin):
    path = openmmlab(tmp_path, swin, more=f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert read(path).spec.preprocess.resize == (256, 256)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stated", "kind"),
    [
        ({"arch": SWIN, "args": Namespace(task="multilabel")}, "multilabel"),
        ({"hyper_parameters": {"task": "regression"}}, "regression"),
        ({"hyper_parameters": {"multi_label": True}}, "multilabel"),
    ],
)
def test_no_softmax_where_a_trainer_says_otherwise(tmp_path, swin, stated, kind):
    path = saved(tmp_path, {"state_dict": swin.state_dict(), **stated})
    assert read(path).spec.task == kind
    assert read(path, output="embedding").spec.output_shapes == {"embedding": (128,)}


def test_no_softmax_over_a_transformers_regression():
    assert read(transformers_swin(problem_type="regression")).spec.task == "regression"


def test_a_scripts_own_size_and_normalisation_are_followed(tmp_path, swin):
    stated = {"mean": torch.full((3,), 0.5), "std": torch.full((3,), 0.25), "img_size": 256}
    found = read(saved(tmp_path, {"model": swin.state_dict(), **stated})).spec.preprocess
    assert (found.size, found.mean, found.std) == ((256, 256), (0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize(
    "stated",
    [
        {"classes": list(NAMES)},
        {"class_to_idx": INDICES, "classes": NAMES},
        {"idx_to_class": {str(index): name for name, index in INDICES.items()}},
        {"hyper_parameters": {"class_names": NAMES, "classes": 7}},
    ],
)
def test_names_stored_beside_the_weights(tmp_path, swin, stated):
    assert read(saved(tmp_path, {"model": swin.state_dict(), **stated})).spec.classes.names == NAMES


@pytest.mark.parametrize(
    "stated",
    [
        {"classes": np.array(NAMES)},
        {"classes": set(NAMES)},
        {"classes": sorted(NAMES), "class_to_idx": INDICES},
        {"classes": dict(enumerate(NAMES, start=1))},
    ],
)
def test_doubtful_stored_names_need_the_option(tmp_path, swin, stated):
    path = saved(tmp_path, {"model": swin.state_dict(), **stated})
    with pytest.raises(InputError, match=r"`classes`.*--classes"):
        read(path)
    assert read(path, classes=NAMES).spec.classes.names == NAMES


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (INDICES, NAMES),
        ({index: name for name, index in INDICES.items()}, NAMES),
        (np.array(NAMES), NAMES),
        ({name: index for index, name in enumerate("2301645")}, tuple("2301645")),
        ({name: index for index, name in enumerate("1234560")}, tuple("1234560")),
    ],
)
def test_names_given_as_a_mapping(tmp_path, swin, given, names):
    assert read(saved(tmp_path, swin.state_dict()), classes=given).spec.classes.names == names
