"""With no GPU, the decoder's own steps run on the CPU, behind the stand-in engine."""

import io
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import vitforge
from vitforge.data.decoding import Encoded
from vitforge.data.probes import make_probes
from vitforge.errors import ImageError, InputError
from vitforge.runtime.gpu_decoding import open_decoder, suits_gpu

pytest.importorskip("torchcodec")
from vitforge.engines.cuda.jpeg import JpegDecoder


def jpeg(size=(90, 120), seed=0, mode="RGB", orientation=1):
    (exif := Image.Exif())[274], file = orientation, io.BytesIO()
    Image.fromarray(make_probes(size, 1, seed)[0]).convert(mode).save(file, "JPEG", exif=exif)
    return Encoded("a.jpg", file.getvalue())


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(34):
        (folder / f"{seed}.jpg").write_bytes(jpeg(seed=seed).data)
    return folder


@pytest.fixture
def decoder(stand_in, monkeypatch):
    class OnCpu(JpegDecoder):
        calls, spoil = [], staticmethod(lambda pixels: pixels)

        def __init__(self, preprocess, device):
            super().__init__(preprocess, "cpu")

        def __call__(self, jpegs):
            self.calls.extend(jpegs)
            return np.ascontiguousarray(self.spoil(super().__call__(jpegs)))

    monkeypatch.setattr("vitforge.engines.cuda.jpeg.JpegDecoder", OnCpu)
    monkeypatch.setattr(import_module("vitforge.pipeline.deploy"), "SECONDS_PER_TIMING", 0.01)
    return OnCpu


def deploy(bundle, images, gpu_decode=True):
    options = {"backend": "tensorrt", "precisions": ["fp16"], "gpu_decode": gpu_decode}
    rows = vitforge.deploy(bundle, eval=images, **options).engines
    return {row.engine: row.status for row in rows if "tensorrt" in row.engine}


def check_pixels(device, tolerance):
    for preprocess in (
        vitforge.Preprocess((56, 48), (64, 64)),
        vitforge.Preprocess((56, 48), (64, 64), interpolation="bilinear"),
        vitforge.Preprocess((56, 48), (56, 48), "letterbox", fill="#0950c8", channels="bgr"),
        vitforge.Preprocess((56, 48), (64, 64), "letterbox", placement="corner"),
    ):
        jpegs = [jpeg(), jpeg((333, 150), 1), jpeg((40, 40), 2, "L")]
        batch = JpegDecoder(preprocess, device)(jpegs)
        pixels = batch if device == "cpu" else batch.owner.cpu().numpy()
        assert (
            np.abs(pixels - np.stack(list(map(preprocess, jpegs))).astype(int)).mean() < tolerance
        )


def test_resizing_follows_pillow():
    check_pixels("cpu", 0.1)


@pytest.mark.gpu
def test_nvjpeg_is_near_pillow():
    check_pixels("cuda:0", 2)


@pytest.mark.parametrize(
    "change", [{"resizer": "opencv"}, {"channels": "grey"}, {"fill": "edge"}, {"pad_first": True}]
)
def test_a_recipe_that_the_gpu_cannot_do_is_refused(change):
    recipe = vitforge.Preprocess((56, 56), (56, 56), "letterbox", **change)
    with pytest.raises(InputError, match="cannot do this model's preprocessing"):
        open_decoder(SimpleNamespace(input="uint8", preprocess=recipe), None)


def test_only_plain_whole_jpegs_go_to_the_gpu():
    assert suits_gpu(jpeg()) and suits_gpu(jpeg(mode="L"))
    others = [
        jpeg(mode="CMYK"),
        jpeg(orientation=6),
        jpeg((32, 200)),
        Encoded("", jpeg().data[:-9]),
    ]
    assert not any(map(suits_gpu, others))


def test_it_is_on_after_passing_and_can_be_turned_off(decoder, calibrated, photos, images):
    assert deploy(calibrated, photos) == {
        "tensorrt cuda fp16": "pass",
        "tensorrt+nvjpeg cuda fp16": "pass",
    }
    damaged = jpeg().data[:700] + b"\xff\xc4\x00\x02\xff\xc0\x00\x00\xff\xd9"
    inputs = [jpeg(seed=1).data, images / "000.png", damaged, jpeg(seed=2).data]
    decoder.calls.clear()
    through_gpu = list(vitforge.load(calibrated).predict_each(inputs, 1))
    assert {call.data for call in decoder.calls} == {inputs[0], damaged, inputs[3]}

    assert deploy(calibrated, photos, gpu_decode=False) == {"tensorrt cuda fp16": "pass"}
    decoder.calls.clear()
    through_pillow = list(vitforge.load(calibrated).predict_each(inputs, 1))
    assert not decoder.calls
    assert isinstance(through_gpu.pop(2), ImageError) and isinstance(
        through_pillow.pop(2), ImageError
    )
    assert [x.indices for x in through_gpu] == [x.indices for x in through_pillow]


def test_it_stays_off_if_it_fails_or_saw_no_jpeg(decoder, calibrated, photos, images):
    assert deploy(calibrated, images)["tensorrt+nvjpeg cuda fp16"] == "inconclusive"
    decoder.spoil = staticmethod(lambda pixels: pixels[..., ::-1])
    assert deploy(calibrated, photos) == {
        "tensorrt cuda fp16": "pass",
        "tensorrt+nvjpeg cuda fp16": "fail",
    }
    assert vitforge.load(calibrated).replicas[0].decoder is None
