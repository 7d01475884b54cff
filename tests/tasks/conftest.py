from functools import cache

import pytest

from tests.support.miniatures import small_swin
from tests.support.tasks import from_pyramid
from vitforge import pipeline
from vitforge.engines.onnxruntime.simulation import simulate

NAMES = ["cat", "=dog", "<b>eel"]
OPTIONS = {
    "multilabel": {"task": "multilabel", "classes": NAMES},
    "regression": {"task": "regression", "classes": NAMES},
    "embedding": {"output": "embedding"},
}


@pytest.fixture(scope="session")
def bundle_for(tmp_path_factory):
    @cache
    def make(task):
        bundle = tmp_path_factory.mktemp(task) / task
        if task in ("segmentation", "tensors"):
            return from_pyramid(bundle, task)
        if task == "binary":
            pipeline.export(small_swin(num_classes=1), bundle, task="multilabel")
        else:
            pipeline.export(small_swin(num_classes=3), bundle, **OPTIONS[task])
        return bundle

    return make


@pytest.fixture(autouse=True)
def judged_against_the_graph(monkeypatch):
    """The weights of a bundle that `from_pyramid` made do not give its outputs."""
    monkeypatch.delenv("VITFORGE_API_KEY", raising=False)
    monkeypatch.setattr(
        "vitforge.models.reference.weights_runner",
        lambda bundle: simulate(bundle, bundle.require("graph", "fp32")),
    )
