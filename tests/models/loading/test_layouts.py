"""Each library's checkpoints against that library, or against its key names where it is absent."""

import argparse
import re
import sys
from collections import deque
from types import ModuleType

import numpy as np
import pytest
import timm
import timm.optim
import timm.utils
import torch
import torchvision
import transformers
from PIL import Image

from tests.models.loading.checkpoints import (
    DEPTHS,
    HEADS,
    as_microsoft,
    as_openmmlab,
    assert_same,
    read,
    read_as_stated,
    saved,
    timm_swin,
    transformers_swin,
)
from tests.support.miniatures import scramble
from vitforge.data.probes import make_probes
from vitforge.errors import InputError
from vitforge.models import create_model, register_with_timm
from vitforge.models.swin.layouts import standard_merge_order

SIZES = [(224, 224), (200, 264), (226, 261)]


@pytest.fixture
def foreign_class(monkeypatch):
    """A class that exists while a checkpoint is saved, and not when it is loaded."""

    def make(module, name, base=object):
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
        setattr(sys.modules[module], name, made := type(name, (base,), {"__module__": module}))
        return made

    return make


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("form", ["folder", "live", "state dict"])
def test_transformers_swin(tmp_path, form, size):
    theirs = transformers_swin(id2label=dict(enumerate("abcdefg")))
    theirs.save_pretrained(tmp_path / "hub")
    given = {
        "folder": tmp_path / "hub",
        "live": theirs,
        "state dict": saved(tmp_path, theirs.state_dict(), "m.bin"),
    }
    source = read(given[form], size=size)
    assert_same(source, theirs)
    assert source.spec.classes.names == tuple("0123456" if form == "state dict" else "abcdefg")


@pytest.mark.parametrize("size", [*SIZES, (96, 130)])
def test_torchvision_swin(tmp_path, size):
    theirs = scramble(
        torchvision.models.SwinTransformer([4, 4], 16, DEPTHS, HEADS, [7, 7], num_classes=7)
    )
    assert_same(read(saved(tmp_path, theirs.state_dict(), "m.pt"), size=size), theirs)


@pytest.mark.parametrize("pools", [False, True])
def test_transformers_pvt(tmp_path, pools):
    config = transformers.PvtV2Config(
        num_labels=7, linear_attention=pools, num_attention_heads=[1, 2, 4, 8]
    )
    theirs = scramble(transformers.PvtV2ForImageClassification(config))
    theirs.save_pretrained(tmp_path)
    assert_same(read(tmp_path, size=(200, 264)), theirs)


def test_pvt_authors_layout(tmp_path):
    theirs, state = scramble(timm.create_model("pvt_v2_b0", num_classes=7)), {}
    for name, tensor in theirs.state_dict().items():
        name = name.replace("patch_embed", "stages.0.downsample").replace("dwconv", "dwconv.dwconv")
        if match := re.match(r"stages\.(\d)\.(\w+)(.*)", name):
            part = {"downsample": "patch_embed", "blocks": "block", "norm": "norm"}[match[2]]
            name = f"{part}{int(match[1]) + 1}{match[3]}"
        state[name] = tensor
    assert "block3.1.mlp.dwconv.dwconv.bias" in state
    source = read(saved(tmp_path, state))
    assert_same(source, theirs)


@pytest.mark.parametrize("legacy", [False, True])
def test_microsoft_training_checkpoint(tmp_path, foreign_class, monkeypatch, legacy):
    node, theirs = foreign_class("yacs_config", "CfgNode", dict), timm_swin()
    config = node(DATA=node(IMG_SIZE=224, INTERPOLATION="bilinear"), TEST=node(CROP=True))
    config.frozen = True
    content = {
        "model": as_microsoft(theirs.state_dict()),
        "config": config,
        "max_accuracy": np.float64(81),
    }
    path = saved(tmp_path, content, _use_new_zipfile_serialization=not legacy)
    monkeypatch.undo()
    source = read(path)
    assert_same(source, theirs)
    assert (source.spec.preprocess.resize, source.spec.preprocess.interpolation) == (
        (256, 256),
        "bilinear",
    )


def test_openmmlab_training_checkpoint(tmp_path, foreign_class, monkeypatch, caplog):
    caplog.set_level("INFO")
    theirs, history = timm_swin(), foreign_class("mmengine_logging", "HistoryBuffer")()
    history.values, history.recent = np.arange(3.0), deque([1, 2])
    content = {
        "meta": {
            "dataset_meta": {"classes": tuple("abcdefg")},
            "cfg": "model = dict(img_size=224)",
        },
        "state_dict": as_openmmlab(theirs.state_dict()),
        "ema_state_dict": {"steps": torch.tensor(3)},
        "message_hub": {"log_scalars": {"loss": history}},
    }
    path = saved(tmp_path, content)
    monkeypatch.undo()
    source = read(path)
    assert_same(source, theirs)
    assert source.spec.classes.names == tuple("abcdefg")
    assert "Taking the EMA weights" in caplog.text


def test_openmmlab_merge_order():
    theirs = torch.tensor([0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11])
    assert theirs[standard_merge_order(3)].tolist() == list(range(12))


def test_lightning_checkpoint_with_an_average_beside_the_model(tmp_path):
    theirs = timm_swin()
    state = {f"net_ema.module.{k}": v for k, v in theirs.state_dict().items()}
    state |= {f"net.{k}": 0 * v for k, v in theirs.state_dict().items()} | {
        "loss.weight": torch.ones(7)
    }
    assert_same(read(saved(tmp_path, {"state_dict": state}, "last.ckpt")), theirs)


def test_short_side_follows_the_origin(tmp_path):
    state = timm_swin(num_classes=1000).state_dict()
    keywords = {"width": 16, "depths": (1, 1, 1, 1), "heads": tuple(HEADS)}
    large = as_microsoft(create_model("swin_base_384", **keywords).state_dict())
    torchvisions = torchvision.models.SwinTransformer(
        [4, 4], 16, DEPTHS, HEADS, [7, 7]
    ).state_dict()
    old_timm = {"arch": "swin_tiny_patch4_window7_224", "state_dict": as_microsoft(state)}
    for content, resize, fit in [
        (state, 248, "cover"),
        (old_timm, 248, "cover"),
        (as_microsoft(state), 256, "cover"),
        (torchvisions, 232, "cover"),
        (large, 384, "squash"),
    ]:
        preprocess = read_as_stated(saved(tmp_path, content)).spec.preprocess
        assert (preprocess.resize, preprocess.fit) == ((resize, resize), fit)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessorPil", {"size": {"height": 224, "width": 256}}),
        (
            "BitImageProcessorPil",
            {"size": {"shortest_edge": 255}, "crop_size": {"height": 224, "width": 224}},
        ),
        ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 224}, "do_normalize": False}),
    ],
)
def test_pixels_follow_the_transformers_processor(tmp_path, kind, settings):
    transformers_swin().save_pretrained(tmp_path)
    (processor := getattr(transformers, kind)(**settings)).save_pretrained(tmp_path)
    picture, preprocess = (
        Image.fromarray(make_probes((301, 402), 1)[0]),
        read(tmp_path).spec.preprocess,
    )
    expected = processor(picture, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(preprocess.normalise(preprocess(picture)[None]), expected, atol=1e-5)


def test_multi_label_head_names_its_task():
    model = transformers_swin(problem_type="multi_label_classification")
    assert read(model).spec.task == "multilabel"


def test_size_that_the_origin_cannot_run_is_refused():
    with pytest.raises(InputError, match="their own library"):
        read(transformers_swin(), size=(192, 224))


def test_missing_part_of_qkv_is_named(tmp_path):
    state = transformers_swin().state_dict()
    del state[next(name for name in state if re.search(r"layers\.2.*(key|k_proj)\.bias", name))]
    with pytest.raises(InputError, match=r"layers\.2\.blocks\.0\.attn\.qkv, part k\.bias"):
        read(saved(tmp_path, state))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_unloaded(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.zeros(1)), tmp_path / "m.pt")
    with pytest.raises(InputError, match="TorchScript"):
        read(tmp_path / "m.pt")


def test_checkpoint_from_timms_trainer_deploys_as_it_is(tmp_path):
    register_with_timm()
    register_with_timm()
    usual = {"pretrained": False, "in_chans": 3, "drop_rate": 0.0, "global_pool": None}
    model = timm.create_model(
        "epvt_tiny", num_classes=7, drop_path_rate=0.1, kernel_size=5, **usual
    )
    assert (model.num_classes, model.config.drop_path_rate) == (7, 0.1)
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.9
    average = timm.utils.ModelEmaV3(model)
    scramble(average.module)
    arguments = argparse.Namespace(
        model="epvt_tiny",
        model_kwargs={"kernel_size": 5},
        img_size=96,
        crop_pct=0.75,
        mean=None,
        interpolation="",
    )
    optimiser = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05)
    saver = timm.utils.CheckpointSaver(
        model, optimiser, arguments, average, checkpoint_dir=str(tmp_path)
    )
    saver.save_checkpoint(0, metric=1.0)

    source = read(tmp_path / "model_best.pth.tar")
    assert (source.spec.preprocess.size, source.spec.preprocess.resize) == ((96, 96), (128, 128))
    assert_same(source, average.module)


def test_timm_settings_that_the_tensors_hide_are_refused_not_ignored(tmp_path):
    def trained_with(**arguments):
        content = {"arch": "swin_tiny_patch4_window7_224", "args": argparse.Namespace(**arguments)}
        return read(saved(tmp_path, content | {"state_dict": state}))

    state = timm_swin().state_dict()
    assert (
        trained_with(model_kwargs={"embed_dim": 16}, mean=[0.5]).spec.preprocess.mean == (0.5,) * 3
    )
    with pytest.raises(InputError, match="pools by 'max'"):
        trained_with(gp="max")
    with pytest.raises(InputError, match="act_layer"):
        trained_with(model_kwargs={"act_layer": "relu"})
