"""Models with no head, against the features that their own libraries give."""

import numpy as np
import pytest
import timm
import torch
import transformers

import vitforge
from tests.models.loading.checkpoints import normalised, read, saved, timm_swin, transformers_swin
from tests.support.miniatures import scramble, small_swin
from vitforge import pipeline
from vitforge.data.probes import make_probes
from vitforge.errors import InputError, WrongResultError
from vitforge.models.catalogue import describe


def assert_close(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=1e-4)


def test_swin_model(tmp_path):
    (theirs := transformers_swin("SwinModel")).save_pretrained(tmp_path / "hub")
    ours = read(tmp_path / "hub", output="embedding").model
    assert_close(ours.embedding(normalised()), theirs(normalised()).pooler_output)
    pipeline.export(theirs, tmp_path / "live", output="embedding", preprocess="timm")


def test_swin_backbone_keeps_the_norms_of_its_maps(tmp_path, caplog):
    theirs = transformers_swin("SwinBackbone", out_indices=[2, 3, 4])
    theirs.save_pretrained(tmp_path / "hub")
    for given in tmp_path / "hub", theirs:
        pipeline.export(
            given, tmp_path / "bundle", output="pyramid", max_batch=2, preprocess="timm"
        )
        with vitforge.load(tmp_path / "bundle") as loaded:
            maps = loaded.features(pixels := make_probes((224, 224), 2))
        images = torch.from_numpy(read(given, output="pyramid").spec.preprocess.normalise(pixels))
        assert_close((torch.tensor(np.asarray(m)) for m in maps[1:]), theirs(images).feature_maps)
    assert "out_indices are [2, 3, 4]" in caplog.text
    with pytest.raises(InputError, match="--output pyramid"):
        read(tmp_path / "hub", output="embedding")


def test_pvt_backbone(tmp_path):
    config = transformers.PvtV2Config(out_indices=[0, 1, 2, 3])
    (theirs := scramble(transformers.PvtV2Backbone(config))).save_pretrained(tmp_path)
    ours = read(tmp_path, output="pyramid").model
    assert_close(ours.pyramid(normalised()), theirs(normalised()).feature_maps)


def test_timms_features_only(tmp_path):
    swin = timm_swin(features_only=True)
    ours = read(path := saved(tmp_path, swin.state_dict()), output="pyramid").model
    assert_close(ours.pyramid(normalised()), (x.permute(0, 3, 1, 2) for x in swin(normalised())))
    with pytest.raises(InputError, match="no trained final norm"):
        read(path, output="embedding")

    pvt = scramble(timm.create_model("pvt_v2_b0", features_only=True))
    ours = read(saved(tmp_path, pvt.state_dict()), output="pyramid").model
    assert_close(ours.pyramid(normalised()), pvt(normalised()))


def test_live_backbone_is_the_reference_for_its_maps(tmp_path):
    theirs = timm_swin(features_only=True, out_indices=(1, 2))
    pipeline.export(theirs, tmp_path / "bundle", output="pyramid", max_batch=2, preprocess="timm")
    theirs.layers_2.blocks[0].mlp.act = torch.nn.ReLU()
    with pytest.raises(WrongResultError):
        pipeline.export(
            theirs, tmp_path / "bundle", output="pyramid", max_batch=2, preprocess="timm"
        )


def test_backbone_fields_leave_a_classifiers_description_as_released():
    assert not describe(small_swin().config).keys() & {"final_norm", "map_norms"}
