import argparse
import json
import os

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from tests.support.miniatures import scramble, small_epvt, torch_logits
from vitforge.data.probes import make_probes
from vitforge.errors import InputError
from vitforge.models import save_checkpoint
from vitforge.models.loading.sources import resolve
from vitforge.options import ExportOptions


@pytest.fixture(scope="module")
def pvt():
    return scramble(timm.create_model("pvt_v2_b0", num_classes=7))


def read(path, **options):
    return resolve(path, ExportOptions(preprocess="timm", **options))


def saved(tmp_path, content):
    torch.save(content, tmp_path / "model.pth")
    return tmp_path / "model.pth"


def assert_same(source, model):
    images = make_probes(source.spec.preprocess.size, 1)
    np.testing.assert_allclose(
        torch_logits(source.model, images), torch_logits(model, images), atol=1e-4
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state},
        lambda state: {"state_dict": {f"module._orig_mod.{k}": v for k, v in state.items()}},
        lambda state: {"state_dict": {}, "state_dict_ema": state, "args": argparse.Namespace(lr=1)},
    ],
)
def test_wrapped_timm_weights_load(tmp_path, pvt, wrap):
    source = read(saved(tmp_path, wrap(pvt.state_dict())))
    assert (source.spec.name, len(source.spec.classes.names)) == ("pvt_v2_b0", 7)
    assert_same(source, pvt)


def test_timm_folder_brings_its_preprocessing_and_names(tmp_path, pvt):
    stated = {"input_size": [3, 96, 96], "crop_pct": 0.75, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "pvt_v2_b0", "pretrained_cfg": stated, "label_names": list("abcdefg")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(pvt.state_dict(), tmp_path / "model.safetensors")
    spec = read(tmp_path).spec
    assert (spec.preprocess.size, spec.preprocess.resize) == ((96, 96), (128, 128))
    assert (spec.preprocess.std, spec.classes.names) == ((0.25,) * 3, tuple("abcdefg"))


def test_our_checkpoint_carries_what_shapes_do_not_show(tmp_path):
    model = small_epvt(heads=(2, 4), activation="gelu", kernel_size=5)
    save_checkpoint(model, tmp_path / "ours.safetensors")
    source = read(tmp_path / "ours.safetensors")
    assert source.model.config == model.config
    assert_same(source, model)


def test_missing_tensor_is_named(tmp_path, pvt):
    state = pvt.state_dict()
    del state["stages.2.blocks.1.attn.kv.bias"]
    with pytest.raises(InputError, match=r"stages\.2\.blocks\.1\.attn\.kv\.bias is missing"):
        read(saved(tmp_path, state))


def test_names_must_match_the_head(tmp_path, pvt):
    with pytest.raises(InputError, match="1,000 class names, but the model has 7"):
        read(saved(tmp_path, pvt.state_dict()), classes=[str(n) for n in range(1000)])


def test_code_in_a_checkpoint_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError):
        read(saved(tmp_path, {"model": Trap()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04cut short"])
def test_damaged_checkpoint_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read(tmp_path / name)


def test_swin_v2_is_refused_by_name(tmp_path):
    model = timm.create_model("swinv2_tiny_window8_256", embed_dim=24, depths=(1, 1, 1, 1))
    with pytest.raises(InputError, match="Swin V2"):
        read(saved(tmp_path, model.state_dict()))


def test_unpublished_model_needs_random_weights():
    with pytest.raises(InputError, match="--random-weights"):
        read("epvt_tiny")
    assert read("epvt_tiny", random_weights=True).spec.random_weights
