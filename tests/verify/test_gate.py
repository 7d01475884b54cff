from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.miniatures import SIZE, small_swin
from vitforge.data.classes import Classes
from vitforge.data.loading import LoadedImage
from vitforge.data.preprocess import Preprocess
from vitforge.data.probes import make_probes
from vitforge.models.loading.sources import resolve
from vitforge.models.reference import TorchRunner
from vitforge.options import ExportOptions
from vitforge.precisions import PRECISIONS
from vitforge.tasks.classification import TopOneMetrics
from vitforge.tasks.limits import wilson_lower
from vitforge.verify.gate import Comparison, judge
from vitforge.verify.parity import CachingRunner, compare
from vitforge.verify.self_check import Probes

PREPROCESS = Preprocess(SIZE, SIZE)
SPEC = resolve(small_swin(), ExportOptions()).spec
PIXELS = make_probes(SIZE, 200)


class Altered:
    def __init__(self, alter, model=None):
        self.inner, self.alter, self.calls = (
            TorchRunner(model or small_swin(), PREPROCESS),
            alter,
            0,
        )

    def run(self, batch, crowded=False):
        self.calls += 1
        return {"logits": self.alter(self.inner.run(batch)["logits"])}


def faithful():
    return Altered(lambda logits: logits)


def verdict(runner, precision, reference=None):
    images = [LoadedImage(pixels, None, str(n), Path(str(n))) for n, pixels in enumerate(PIXELS)]
    counts = compare(runner, reference or faithful(), images, PRECISIONS[precision].gate, SPEC)
    return judge(counts, PRECISIONS[precision].gate, random_weights=False).verdict


def judged(precision="int8", random_weights=False, error=0.0, **counts):
    gate = PRECISIONS[precision].gate
    metrics = TopOneMetrics(Classes.numbered(1000).names, gate, **counts)
    sums = {"squared_error": {"logits": error**2}, "squared_reference": {"logits": 1.0}}
    return judge(Comparison(metrics, metrics.images, **sums), gate, random_weights)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gate_passes_the_right_model_and_fails_swapped_rows_and_nans(precision):
    nans = Altered(lambda logits: logits * np.nan)
    assert verdict(faithful(), precision) == "pass"
    assert verdict(Altered(lambda logits: logits[::-1]), precision) == "fail"
    assert verdict(nans, precision) == "fail"
    assert verdict(nans, precision, reference=nans) == "fail"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gate_fails_a_wrong_shift_mask(precision):
    model = small_swin()
    attention = model.layers[0].blocks[1].attn
    attention.mask = attention.mask.flip(0)
    assert verdict(Altered(lambda logits: logits, model), precision) == "fail"


def test_wilson_interval_matches_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", table I.
    assert wilson_lower(81, 263) == pytest.approx(0.2553, abs=1e-4)
    assert wilson_lower(1, 29) == pytest.approx(0.0061, abs=1e-4)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"images": 200, "flips": 4}, "pass"),
        ({"images": 200, "flips": 5}, "inconclusive"),
        ({"images": 200, "flips": 9}, "fail"),
        ({"images": 199}, "inconclusive"),
        ({"images": 200, "error": 0.11}, "fail"),
        ({"images": 1, "flips": 1}, "inconclusive"),
        ({"images": 199, "flips": 10}, "inconclusive"),
        ({"images": 20, "error": 0.11}, "inconclusive"),
        ({"images": 1, "error": 0.31}, "fail"),
        ({"images": 3, "flips": 3, "random_weights": True}, "pass"),
        ({"images": 3, "error": 0.11, "random_weights": True}, "fail"),
    ],
)
def test_verdicts(counts, expected):
    assert judged(**counts).verdict == expected


@pytest.mark.parametrize(
    ("lost", "gained", "expected"), [(8, 4, "pass"), (8, 3, "inconclusive"), (14, 0, "fail")]
)
def test_drop_is_paired(lost, gained, expected):
    labelled = {"images": 800, "labelled": 800, "reference_correct": 680}
    assert judged(flips=lost + gained, lost=lost, gained=gained, **labelled).verdict == expected


@given(st.integers(200, 3000), st.integers(1, 4))
def test_the_images_asked_for_would_settle_it(images, excess):
    flips = images // 50 + excess
    first = judged(images=images, flips=flips)
    if first.verdict == "inconclusive":
        total = images + first.more_images
        assert judged(images=total, flips=-(-flips * total // images)).verdict == "fail"
    else:
        assert first.verdict == "fail"


def test_reference_near_chance_is_a_label_mismatch():
    judgement = judged(images=800, labelled=800, reference_correct=7)
    assert judgement.verdict == "inconclusive"
    assert "label mismatch" in judgement.reason


@pytest.mark.parametrize(("precision", "tied"), [("fp16", 1), ("fp32", 0), ("int8", 0)])
def test_only_flips_within_rounding_are_excused(precision, tied):
    expected = np.float32([[8.004, 8.0, 0], [8.1, 8.0, 0]])
    counts = TopOneMetrics("abc", PRECISIONS[precision].gate)
    images = [LoadedImage(PIXELS[n], 0, str(n), Path(str(n))) for n in range(2)]
    counts.add(images, {"logits": expected[:, [1, 0, 2]]}, {"logits": expected})
    assert (counts.tied_flips, counts.flips, counts.lost) == (tied, 2 - tied, 2 - tied)


def test_reference_runs_once_for_each_batch():
    reference = CachingRunner(inner := faithful())
    first = [reference.run(batch)["logits"] for batch in (PIXELS[:2], PIXELS[2:5])]
    assert np.array_equal(reference.run(PIXELS[:2])["logits"], first[0])
    assert np.array_equal(reference.run(PIXELS[2:5])["logits"], first[1])
    assert inner.calls == 2


def test_self_check_sees_mixed_rows_however_wide_its_tolerance():
    probes = Probes(PIXELS[:8], faithful().run(PIXELS[:8])["logits"], tolerance=10.0)
    assert probes.find_fault(faithful(), [1, 2, 20]) is None
    assert "at batch 2" in probes.find_fault(Altered(lambda logits: logits[::-1]), [1, 2]).reason
