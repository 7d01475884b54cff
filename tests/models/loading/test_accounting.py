"""Every tensor of a checkpoint is used, or is named."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from tests.models.loading.checkpoints import (
    DEPTHS,
    HEADS,
    assert_same,
    read,
    saved,
    timm_swin,
    under,
)
from tests.support.miniatures import scramble
from vitforge.errors import InputError


@pytest.fixture(scope="module")
def swin():
    return timm_swin()


@pytest.fixture(autouse=True)
def notes(caplog):
    caplog.set_level("INFO")


HEADS_BESIDE = [
    ("fc.weight", (5, 7)),
    ("projection.weight", (8, 128)),
    ("neck.0.weight", (8, 16, 1, 1)),
]
BEFORE = [
    ("mean", (3, 1, 1)),
    ("stem.weight", (3, 1, 3, 3)),
    ("scaler.std", (3,)),
    ("score_scale", ()),
]


@pytest.mark.parametrize("output", ["logits", "embedding"])
@pytest.mark.parametrize("prefix", ["backbone.", ""])
@pytest.mark.parametrize(("name", "shape"), HEADS_BESIDE + BEFORE)
def test_tensor_beside_the_model_is_refused(tmp_path, swin, name, shape, prefix, output):
    state = {prefix + k: v for k, v in swin.state_dict().items()} | {name: torch.rand(shape)}
    with pytest.raises(InputError, match=f"no place for {name}"):
        read(saved(tmp_path, state), output=output)


def test_head_in_a_container_of_its_own_is_refused(tmp_path, swin):
    content = {"model": swin.state_dict(), "best_head": nn.Linear(7, 5).state_dict()}
    with pytest.raises(InputError, match=r"best_head\.weight, best_head\.bias"):
        read(saved(tmp_path, content))


def test_head_beside_a_pvt_is_refused(tmp_path):
    state = timm.create_model("pvt_v2_b0").state_dict() | {"fc.weight": torch.rand(5, 1000)}
    with pytest.raises(InputError, match=r"no place for fc\.weight"):
        read(saved(tmp_path, state))


@pytest.mark.parametrize(("name", "shape"), HEADS_BESIDE)
def test_pyramid_names_the_heads_it_leaves_out(tmp_path, swin, caplog, name, shape):
    state = under("backbone", swin.state_dict()) | {name: torch.rand(shape)}
    read(saved(tmp_path, state), output="pyramid")
    assert f"leaves out {name}" in caplog.text
    assert "backbone.head.fc.weight" in caplog.text


@pytest.mark.parametrize(("name", "shape"), [*BEFORE, ("backbone.layers.0.gate.weight", (16, 16))])
def test_pyramid_refuses_what_may_change_its_maps(tmp_path, swin, name, shape):
    state = under("backbone", swin.state_dict()) | {name: torch.rand(shape)}
    with pytest.raises(InputError, match=f"no place for {name}"):
        read(saved(tmp_path, state), output="pyramid")


def test_training_state_is_named_and_left_out(tmp_path, swin, caplog):
    optimiser = {"state": {0: {"exp_avg": torch.rand(3, 3)}}}
    content = {"model": swin.state_dict(), "optimizer": optimiser, "best_acc1": torch.tensor(0.9)}
    assert_same(read(saved(tmp_path, content)), swin)
    assert "only training uses: optimizer, best_acc1" in caplog.text


@pytest.mark.parametrize(
    ("plain", "average"),
    [("model_state_dict", "ema_state_dict"), ("state_dict", "ema_state_dict"), ("semantic", "ema")],
)
def test_the_average_is_both_said_and_taken(tmp_path, swin, caplog, plain, average):
    content = {plain: timm_swin(seed=1).state_dict(), average: swin.state_dict()}
    assert_same(read(saved(tmp_path, content)), swin)
    assert f"Taking the EMA weights, from '{average}'" in caplog.text


def test_mmengine_keeps_its_average_in_state_dict(tmp_path, swin):
    plain = under("module", timm_swin(seed=1).state_dict()) | {"steps": torch.tensor(3)}
    content = {"meta": {"epoch": 1}, "state_dict": swin.state_dict(), "ema_state_dict": plain}
    assert_same(read(saved(tmp_path, content)), swin)


@pytest.mark.parametrize("key", ["model_state", "teacher", "anything"])
def test_weights_load_from_under_any_key(tmp_path, swin, caplog, key):
    assert_same(read(saved(tmp_path, {"epoch": 1, key: swin.state_dict()})), swin)
    assert f"plain (not EMA) weights, from '{key}'" in caplog.text


def test_a_choice_of_models_is_listed(tmp_path, swin):
    content = {"student": timm_swin(seed=1).state_dict(), "teacher": swin.state_dict()}
    with pytest.raises(InputError, match="'student', 'teacher'"):
        read(saved(tmp_path, content))
    assert_same(read(saved(tmp_path, content | {"student": swin.state_dict()})), swin)


@pytest.mark.parametrize("name", ["qkv.lora_A.default.weight", "qkv.base_layer.weight"])
def test_unmerged_adapter_says_to_merge(tmp_path, swin, name):
    state = swin.state_dict() | {f"layers.0.blocks.0.attn.{name}": torch.rand(4, 16)}
    with pytest.raises(InputError, match="Merge it first"):
        read(saved(tmp_path, state))


def torchvision_swin(*layers):
    model = torchvision.models.SwinTransformer([4, 4], 16, DEPTHS, HEADS, [7, 7])
    model.head = nn.Sequential(*layers, nn.Linear(128, 7))
    return scramble(model)


def test_gap_before_the_head_needs_the_module(tmp_path):
    model = torchvision_swin(nn.ReLU(), nn.Dropout())
    with pytest.raises(InputError, match=r"head\.2\.weight .* Write a script"):
        read(saved(tmp_path, model.state_dict()))
    assert read(model).head


def test_gap_before_the_backbone_needs_the_module(tmp_path, swin):
    with pytest.raises(InputError, match="Write a script"):
        read(saved(tmp_path, nn.Sequential(nn.Tanh(), swin).state_dict()))


def test_one_layer_before_the_head_is_taken_for_a_dropout(tmp_path, caplog):
    assert_same(read(model := torchvision_swin(nn.Dropout())), model)
    assert "for a dropout" not in caplog.text
    assert_same(read(saved(tmp_path, model.state_dict())), model)
    assert "for a dropout" in caplog.text


def test_module_with_no_forward_is_refused(swin):
    with pytest.raises(InputError, match=r"ModuleDict cannot be .* called"):
        read(nn.ModuleDict({"net": swin}))
