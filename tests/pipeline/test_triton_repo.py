import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, small_swin
from tests.support.serving import running
from vitforge import pipeline
from vitforge.bundle import edit_bundle
from vitforge.cli import main
from vitforge.errors import InputError, WrongResultError


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def test_repository_has_config_labels_and_graph(named_original, tmp_path, capsys):
    assert main(["triton-repo", str(named_original), str(tmp_path)]) == 0
    assert "parity" in capsys.readouterr().out
    config = config_in(folder := tmp_path / "pets")
    assert (config.name, config.platform, config.max_batch_size) == ("pets", "tensorrt_plan", 10)
    (images,), (logits,) = config.input, config.output
    assert (images.name, images.data_type) == ("images", model_config_pb2.TYPE_UINT8)
    assert (images.dims, logits.name, logits.dims) == ([56, 56, 3], "logits", [10])
    assert config.HasField("dynamic_batching")
    assert config.parameters["vitforge_precision"].string_value == "fp32"
    assert (folder / logits.label_filename).read_text().splitlines() == AWKWARD_NAMES
    assert (folder / "fp32.onnx").read_bytes() == (named_original / "fp32.onnx").read_bytes()
    assert os.listdir(tmp_path) == ["pets"]


def test_script_leaves_an_engine_only_if_trtexec_succeeds(named_original, tmp_path):
    folder = tmp_path / "a 'repo' $HOME" / "pets"
    pipeline.triton_repo(named_original, folder.parent, precision="fp16")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for status in (1, 0):
        stand_in = f'#!/bin/sh\ntest -f "${{1#*=}}" && echo "$@" > "${{2#*=}}"\nexit {status}\n'
        (tmp_path / "trtexec").write_text(stand_in)
        (tmp_path / "trtexec").chmod(0o755)
        assert subprocess.run([folder / "build.sh"], env=environment).returncode == status
        assert os.listdir(folder / "1") == ["model.plan"][status:]
    arguments = (folder / "1" / "model.plan").read_text().split()
    assert {"--onnx=fp16.onnx", "--stronglyTyped", "--maxShapes=images:10x56x56x3"} < set(arguments)
    pipeline.triton_repo(named_original, folder.parent, precision="fp16")
    with pytest.raises(InputError, match="left as it is"):
        pipeline.triton_repo(named_original, folder.parent, precision="fp32")


@pytest.mark.parametrize("input", ["uint8", "float"])
def test_client_preprocesses_as_the_bundle_does(input, tmp_path, images):
    bundle = tmp_path / 'odd "name" é'
    pipeline.export(
        small_swin(), bundle, max_batch=2, input=input, resize=70, interpolation="bilinear"
    )
    folder = pipeline.triton_repo(bundle, tmp_path / "repo").folder
    assert config_in(tmp_path / "repo" / bundle.name).name == bundle.name
    paths = sorted(images.iterdir())[:3]
    with (
        vitforge.load(bundle, device="cpu") as classifier,
        running({bundle.name: classifier}) as client,
    ):
        command = [sys.executable, f"{folder}/client.py", "--url", client.address, "--top-k", "1"]
        lines = subprocess.check_output([*command, *paths], text=True).splitlines()
        for path, line in zip(paths, lines[1::2], strict=True):
            (logits,) = classifier.logits(classifier.preprocess(path)[None])
            assert list(map(float, line.split(":"))) == pytest.approx(
                [logits.max(), logits.argmax()], abs=1e-4
            )


def test_precision_follows_the_verdicts(deployed, images, tmp_path, no_gpu):
    pipeline.parity(deployed, images, precision="fp16")
    assert pipeline.triton_repo(deployed, tmp_path / "a").precision == "fp16"
    with edit_bundle(deployed) as draft:
        draft.record(replace(draft.manifest.verdicts[-1], verdict="fail"))
    assert pipeline.triton_repo(deployed, tmp_path / "b").precision == "fp32"
    with pytest.raises(WrongResultError, match=r"fp16\.onnx"):
        pipeline.triton_repo(deployed, tmp_path / "c", precision="fp16")


def test_fastest_passed_tensorrt_engine_decides(
    stand_in, calibrated, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(import_module("vitforge.pipeline.deploy"), "SECONDS_PER_TIMING", 0.01)
    summary = vitforge.deploy(calibrated, eval=images, backend="tensorrt", precisions=["fp32"])
    model = pipeline.triton_repo(calibrated, tmp_path / "repo")
    assert summary.default == "tensorrt cuda fp32"
    assert (model.precision, model.reason) == ("fp32", "the fastest that passed parity in TensorRT")
