import json

import pytest
import torch

from tests.support.miniatures import FAMILIES
from vitforge.errors import InputError
from vitforge.models import CATALOGUE, create_model
from vitforge.models.catalogue import describe, parse_architecture

PARAMETERS = {
    "swin_tiny": 28_288_354,
    "swin_small": 49_606_258,
    "swin_base": 87_768_224,
    "swin_large": 196_532_476,
    "swin_v2_tiny": 28_347_154,
    "epvt_tiny": 3_418_440,
    "epvt_small": 18_319_528,
    "epvt_small_14m": 14_058_152,
    "epvt_large": 22_653_352,
    "pvt_v2_b2_li": 22_553_512,
}


def count(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS.items())
def test_parameter_counts(name, parameters):
    with torch.device("meta"):
        assert count(create_model(name)) == parameters


@pytest.mark.parametrize("name", [name for name, v in CATALOGUE.items() if v.hub_id])
def test_published_variants_are_timms(name):
    import timm

    variant = CATALOGUE[name]
    published = timm.get_pretrained_cfg(f"{variant.timm_name}.{variant.timm_tag}")
    assert published.num_classes == variant.config.num_classes
    with torch.device("meta"):
        ours, theirs = create_model(name), timm.create_model(variant.timm_name)
    assert count(ours) == count(theirs)


@pytest.mark.parametrize("name", CATALOGUE)
def test_architecture_survives_json(name):
    config = CATALOGUE[name].config
    assert parse_architecture(json.loads(json.dumps(describe(config)))) == config


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_trains(family):
    torch.manual_seed(0)
    model = FAMILIES[family]((60, 68), drop_path_rate=0.1).train()
    images, labels = torch.randn(8, 3, 60, 68), torch.arange(8)
    optimiser, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(20):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


def test_unknown_names_and_settings_are_refused():
    with pytest.raises(InputError, match="swin_tiny"):
        create_model("resnet50")
    with pytest.raises(InputError, match="kernel_size 4"):
        create_model("epvt_tiny", kernel_size=4)
