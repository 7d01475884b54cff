"""Folders and hub repositories, as timm and transformers write them."""

import json

import pytest
import timm
import transformers
from huggingface_hub.errors import EntryNotFoundError
from timm.models._hub import save_for_hf

from tests.models.loading.checkpoints import (
    SMALL,
    SWIN,
    assert_same,
    read,
    timm_swin,
    transformers_swin,
)
from tests.support.miniatures import scramble
from vitforge.errors import InputError


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves tmp_path as every repository."""

    def download(_, name):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224}')
    return "someone/model"


@pytest.mark.parametrize(
    "make",
    [
        timm_swin,
        lambda: timm.create_model("pvt_v2_b0", num_classes=7),
        lambda: timm.create_model("pvt_v2_b0", num_classes=7, num_heads=(2, 2, 4, 4), linear=True),
    ],
)
def test_timms_save_for_hf(tmp_path, make):
    theirs = scramble(make())
    names = {"label_names": dict(reversed(list(enumerate("abcdefg"))))}
    save_for_hf(theirs, tmp_path, model_config=names, safe_serialization=True)
    assert_same(source := read(tmp_path), theirs)
    assert source.spec.classes.names == tuple("abcdefg")


def test_timm_wrapper(tmp_path):
    stated = {"input_size": [3, 224, 224], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = transformers.TimmWrapperConfig(
        architecture=SWIN,
        model_args=SMALL,
        id2label=dict(enumerate("abcdefg")),
        pretrained_cfg=stated,
    )
    theirs = scramble(transformers.TimmWrapperForImageClassification(config))
    theirs.save_pretrained(tmp_path)
    for source in read(tmp_path), read(theirs, preprocess="timm"):
        assert_same(source, theirs)
        assert (source.spec.preprocess.resize, source.spec.preprocess.std) == (
            (280, 280),
            (0.25,) * 3,
        )
        assert source.spec.classes.names == tuple("abcdefg")


def test_sharded_weights(tmp_path, hub):
    (theirs := transformers_swin()).save_pretrained(tmp_path, max_shard_size="500KB")
    shards = sorted(tmp_path.glob("model-*"))
    assert len(shards) > 1
    assert_same(read(tmp_path), theirs)
    assert_same(read(hub), theirs)
    shards[1].unlink()
    with pytest.raises(InputError, match=shards[1].name):
        read(tmp_path)


def test_adapter_beside_its_base_says_to_merge(tmp_path, hub):
    transformers_swin().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    for given in tmp_path, tmp_path / "model.safetensors", hub:
        with pytest.raises(InputError, match="Merge it first"):
            read(given)


def test_trainer_folder(tmp_path):
    (theirs := transformers_swin()).save_pretrained(tmp_path / "checkpoint-500")
    (tmp_path / "training_args.bin").touch()
    assert_same(read(tmp_path), theirs)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 256}')
    assert read(tmp_path).spec.preprocess.size == (256, 256)
    theirs.save_pretrained(tmp_path / "checkpoint-1000")
    with pytest.raises(InputError, match="checkpoint-500, checkpoint-1000"):
        read(tmp_path)


def test_download_cut_short(monkeypatch):
    class RemoteProtocolError(Exception):
        """As the hub's HTTP client has it: no OSError."""

    def download(*_):
        raise RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=r"could not be fetched .*RemoteProtocolError"):
        read("swin_tiny")
