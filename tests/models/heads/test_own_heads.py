"""A user's own module around a supported backbone, against that module itself."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import vitforge
from tests.models.loading.checkpoints import read, saved, under
from tests.support.miniatures import metadata_in, relative_error, scramble, small_epvt, small_swin
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.data.probes import make_probes
from vitforge.errors import InputError, WrongResultError

SIZE, WIDTH = (64, 64), 64
RECIPE = {"size": SIZE, "preprocess": "squash", "mean": (0.5,) * 3, "std": (0.25,) * 3}
SMALL = {"embed_dim": 32, "depths": (2, 1), "num_heads": (2, 4)}


def timm_swin(**changes):
    fields = SMALL | {"img_size": SIZE, "num_classes": 0} | changes
    return timm.create_model("swin_tiny_patch4_window7_224", **fields)


class Wrapper(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, images):
        return self.function(self, images)


def mlp(outputs=5):
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, outputs))


def assert_same_outputs(model, tmp_path, channels=3, **options):
    """Returns the bundle's ModelSpec."""
    model = scramble(model)
    pipeline.export(model, tmp_path / "bundle", max_batch=4, **RECIPE | options)
    with vitforge.load(tmp_path / "bundle") as loaded:
        for count in (1, 2, 3):
            pixels = np.stack([loaded.preprocess(x) for x in make_probes((70, 90), count, count)])
            images = torch.from_numpy(loaded.model.preprocess.normalise(pixels))[:, :channels]
            with torch.no_grad():
                theirs = model(images)
            theirs = theirs.logits if hasattr(theirs, "logits") else theirs
            theirs = theirs.values() if isinstance(theirs, dict) else theirs
            theirs = [theirs] if isinstance(theirs, torch.Tensor) else theirs
            for ours, wanted in zip(loaded.outputs(pixels).values(), theirs, strict=True):
                assert relative_error(ours.ravel(), wanted.float().numpy().ravel()) < 1e-4
        return loaded.model


def test_mlp_after_timms_swin_leaves_the_backbone_to_us(tmp_path):
    spec = assert_same_outputs(nn.Sequential(timm_swin(), mlp()), tmp_path)
    assert spec.head_inputs == {"backbone:/stride8": (WIDTH, 8, 8)}
    assert (spec.task, len(spec.classes.names)) == (None, 5)
    head = (tmp_path / "bundle" / "head.onnx").read_bytes()
    assert len(head) < 15_000  # the backbone's weights are 300 kB
    assert b".py" not in head


def test_torchvisions_swin_with_its_head_replaced(tmp_path):
    model = torchvision.models.SwinTransformer([4, 4], 32, [2, 1], [2, 4], [7, 7])
    model.head = nn.Sequential(mlp(), nn.Softmax(1))
    assert assert_same_outputs(model, tmp_path).gives_probabilities


def test_several_outputs_from_transformers_swin_and_the_image(tmp_path):
    def forward(self, images):
        tokens = self.swin(pixel_values=images).last_hidden_state
        pooled = tokens.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3)
        return {
            "logits": self.a(pooled),
            "age (y)": self.b(tokens[:, 0]).squeeze() + images.mean((1, 2, 3)),
        }

    swin = transformers.SwinModel(transformers.SwinConfig(**SMALL))
    spec = assert_same_outputs(Wrapper(forward, swin=swin, a=mlp(), b=mlp(1)), tmp_path)
    assert spec.output_shapes == {"logits": (5,), "age__y_": (1,)}


@pytest.mark.parametrize("backbone", [small_swin, small_epvt])
def test_neck_over_our_own_pyramid(tmp_path, backbone):
    def forward(self, images):
        fine, coarse = self.backbone.pyramid(images)
        coarse = nn.functional.adaptive_avg_pool2d(self.coarse(coarse), 3)
        return self.fine(fine) + nn.functional.interpolate(coarse, fine.shape[2:], mode="bilinear")

    layers = {"backbone": backbone(SIZE, num_classes=0)}
    fine, coarse = (x.shape[1] for x in layers["backbone"].pyramid(torch.zeros(1, 3, *SIZE)))
    layers |= {"fine": nn.Conv2d(fine, 4, 3, padding=1), "coarse": nn.Conv2d(coarse, 4, 1)}
    spec = assert_same_outputs(Wrapper(forward, **layers), tmp_path, task="segmentation")
    assert (spec.output_shapes, spec.ignore_index) == ({"logits": (4, 16, 16)}, 255)


def test_our_swin_in_window_order_gives_an_embedding(tmp_path):
    def forward(self, images):
        return nn.functional.normalize(self.neck(self.backbone(images)))

    model = Wrapper(forward, backbone=small_swin((112, 112), num_classes=0), neck=mlp(8))
    spec = assert_same_outputs(model, tmp_path, output="embedding", size=(112, 112))
    assert spec.output_shapes == {"embedding": (8,)}
    assert list(spec.head_inputs) == ["backbone:/stride8"]


def test_a_projection_is_part_of_the_embedding(tmp_path):
    model = nn.Sequential(timm_swin(), nn.Linear(WIDTH, 7))
    spec = assert_same_outputs(model, tmp_path, output="embedding")
    assert spec.output_shapes == {"embedding": (7,)}


def test_lora_is_merged(tmp_path):
    model = peft.get_peft_model(timm_swin(num_classes=5), peft.LoraConfig(target_modules=["qkv"]))
    assert assert_same_outputs(model, tmp_path).head_inputs is None


def test_one_linear_layer_needs_no_head_graph(tmp_path):
    model = nn.DataParallel(nn.Sequential(timm_swin(), nn.Dropout(), nn.Linear(WIDTH, 5)))
    assert assert_same_outputs(model, tmp_path).head_inputs is None


@pytest.mark.parametrize(
    ("before", "stem_channels", "channels"),
    [
        (lambda x: (x.flip(1) - 0.4) / 0.2, 3, 3),
        (lambda x: x.repeat(1, 3, 1, 1), 3, 1),
        (lambda x: x, 1, 1),
    ],
)
def test_colour_changes_fold_into_the_stem(tmp_path, before, stem_channels, channels):
    backbone = timm_swin(num_classes=5, in_chans=stem_channels)
    model = Wrapper(lambda self, x: self.backbone(before(x)), backbone=backbone)
    spec = assert_same_outputs(model, tmp_path, channels)
    assert spec.head_inputs is None
    assert (spec.preprocess.channels == "grey") == (channels == 1)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda m, x: m.head(m.backbone(x.tanh())), InputError, "Before its backbone"),
        (lambda m, x: m.head(m.backbone(x.flip(3))), InputError, "Before its backbone"),
        (lambda m, x: m.head(x.flatten(1)[:, :WIDTH]), InputError, "does not call"),
        (lambda m, x: (y := m.backbone(x))[y > 0], InputError, "non-maximum suppression"),
        (
            lambda m, x: y if (y := m.head(m.backbone(x))).max() > 0 else -y,
            InputError,
            "depend on the picture",
        ),
        (lambda m, x: m.head(m.backbone(x)).softmax(0), WrongResultError, "other images"),
        (lambda m, x: m.head(m.backbone(x))[:, 0], InputError, "--task multilabel or --task regr"),
        (lambda m, x: "cat", InputError, "no tensors"),
    ],
)
def test_what_an_engine_cannot_follow_is_refused(tmp_path, forward, error, message):
    model = scramble(Wrapper(forward, backbone=timm_swin(), head=mlp()))
    with pytest.raises(error, match=message):
        pipeline.export(model, tmp_path / "bundle", **RECIPE)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("layer", ["fc", "head.1", "classifier.0"])
@pytest.mark.parametrize("containers", [[""], ["model.", "ema."]])
def test_state_dict_with_one_linear_layer_loads(tmp_path, layer, containers):
    backbone, head = scramble(timm_swin()), scramble(nn.Linear(WIDTH, 5))
    state = under("backbone", backbone.state_dict()) | under(layer, head.state_dict())
    stored = {c + k: x * (1 + (c == "model.")) for c in containers for k, x in state.items()}
    ours, images = read(saved(tmp_path, stored), **RECIPE).model, torch.randn(2, 3, *SIZE)
    torch.testing.assert_close(ours(images), head(backbone(images)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "head", [mlp(), nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(WIDTH, 5))]
)
def test_state_dict_with_more_shows_the_script(tmp_path, head):
    state = nn.Sequential(timm_swin(), *head).state_dict()
    with pytest.raises(InputError, match=r"(?s)script\.py:load.*def load"):
        read(saved(tmp_path, state), **RECIPE)


SCRIPT = """
import sys, timm, torch
from torch import nn
from sizes import HIDDEN
print("loading", sys.argv[1:])

def load():
    torch.manual_seed(0)
    swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=64, num_classes=0, **%r)
    return nn.Sequential(swin, nn.Linear(64, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 3))

def broken():
    return 1 / 0

def number():
    return 3
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sizes.py").write_text("HIDDEN = 32")
    (path := tmp_path / "my model.py").write_text(SCRIPT % SMALL)
    return path


def test_script_deploys_in_every_cpu_backend_and_is_not_needed_again(
    script, tmp_path, images, calibration_images, every_cpu_backend, quick_timings, capsys
):
    bundle, options = tmp_path / "bundle", RECIPE | {"images": calibration_images, "eval": images}
    vitforge.deploy(f"{script}:load", bundle, device="cpu", max_batch=4, **options)
    assert "loading" not in capsys.readouterr().out
    before = open_bundle(bundle).manifest.artifacts
    vitforge.deploy(f"{script}:load", bundle, device="cpu", **options)
    assert open_bundle(bundle).manifest.artifacts == before

    script.unlink()
    errors = {r.name: r.logit_error for r in pipeline.parity(bundle, images).reports}
    assert {"fused cpu int8", "openvino cpu int8", "onnxruntime cpu int8"} < errors.keys()
    assert all(error < (0.06 if "int8" in name else 1e-4) for name, error in errors.items())

    with edit_bundle(bundle) as draft:  # 40 images are too few for an INT8 pass
        for report in draft.manifest.verdicts:
            draft.record(replace(report, verdict="pass"))
    pixels = make_probes((64, 64), 2)
    for backend in ("fused", "openvino", "onnxruntime"):
        vitforge.pack(bundle, tmp_path / "packed", precision="int8", backend=backend)
        with (
            vitforge.load(tmp_path / "packed") as packed,
            vitforge.load(bundle, "int8", backend) as full,
        ):
            np.testing.assert_array_equal(packed.logits(pixels), full.logits(pixels))
    engine = metadata_in(bundle / "engines" / "onnxruntime-cpu-int8.onnx")
    assert engine == metadata_in(bundle / "fp16.onnx") and engine["labels"] == '["0", "1", "2"]'


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (":broken", r"line 13: ZeroDivisionError"),
        (":number", "must return the torch module"),
        (":absent", "no function called absent"),
        ("", "Name the function"),
    ],
)
def test_a_scripts_faults_are_named(script, name, message):
    with pytest.raises(InputError, match=message):
        read(f"{script}{name}", **RECIPE)
