"""KServe v2, as the real tritonclient speaks it."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, SIZE, small_swin, torch_logits
from tests.support.serving import running
from vitforge import pipeline
from vitforge.data.probes import make_probes

PIXELS = make_probes(SIZE, 25, 5)
EXPECTED = torch_logits(small_swin(), PIXELS)
INFER = "/v2/models/pets/infer"


@pytest.fixture
def tritonclient(client):
    with triton.InferenceServerClient(client.address, concurrency=8) as connection:
        yield connection


def inputs(batch, is_binary=True, datatype="UINT8"):
    return [
        triton.InferInput("images", batch.shape, datatype).set_data_from_numpy(batch, is_binary)
    ]


def as_json(**changes):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, *SIZE, 3]}
    return {"inputs": [tensor | {"data": PIXELS[:1].tolist()} | changes]}


@pytest.mark.parametrize("version", ["", "1"])
def test_health_metadata_config_and_statistics(tritonclient, version):
    assert tritonclient.is_server_live() and tritonclient.is_server_ready()
    assert tritonclient.is_model_ready("pets", version)
    assert not tritonclient.is_model_ready("pets", "2") and not tritonclient.is_model_ready("x")
    assert "classification" in tritonclient.get_server_metadata()["extensions"]
    assert tritonclient.get_model_repository_index()[0]["state"] == "READY"
    metadata = tritonclient.get_model_metadata("pets", version)
    assert metadata["inputs"] == [{"name": "images", "datatype": "UINT8", "shape": [-1, 56, 56, 3]}]
    assert metadata["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 10]}]
    config = ParseDict(
        tritonclient.get_model_config("pets", version), model_config_pb2.ModelConfig()
    )
    assert (config.max_batch_size, config.input[0].dims) == (10, [56, 56, 3])

    tritonclient.infer("pets", inputs(PIXELS[:3]), version)
    with pytest.raises(InferenceServerException, match="UINT8"):
        tritonclient.infer("pets", inputs(PIXELS[:1, :8]), version)
    statistics = tritonclient.get_inference_statistics("pets", version)
    assert statistics == tritonclient.get_inference_statistics()
    (stats,) = ParseDict(statistics, service_pb2.ModelStatisticsResponse()).model_stats
    assert (stats.inference_count, stats.execution_count) == (3, 1)
    assert (stats.inference_stats.success.count, stats.inference_stats.fail.count) == (1, 1)


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_batches_of_10_2_10_and_one_above_the_maximum(tritonclient, binary_in, binary_out):
    wanted = [triton.InferRequestedOutput("logits", binary_out)]
    for rows in (np.s_[:10], np.s_[10:12], np.s_[12:22], np.s_[::-1]):
        batch = np.ascontiguousarray(PIXELS[rows])
        reply = tritonclient.infer(
            "pets", inputs(batch, binary_in), outputs=wanted, request_id="é1"
        )
        np.testing.assert_allclose(reply.as_numpy("logits"), EXPECTED[rows], atol=1e-4)
        assert reply.get_response()["id"] == "é1"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_concurrent_and_compressed_requests_get_their_own_rows(tritonclient, compression):
    options = {
        "request_compression_algorithm": compression,
        "response_compression_algorithm": compression,
    }
    calls = [tritonclient.async_infer("pets", inputs(x[None]), **options) for x in PIXELS]
    logits = np.concatenate([call.get_result().as_numpy("logits") for call in calls])
    np.testing.assert_allclose(logits, EXPECTED, atol=1e-4)


@pytest.mark.parametrize("is_binary", [True, False])
def test_classification_extension(tritonclient, is_binary):
    wanted = [triton.InferRequestedOutput("logits", is_binary, class_count=2)]
    classes = tritonclient.infer("pets", inputs(PIXELS[:3]), outputs=wanted).as_numpy("logits")
    assert classes.shape == (3, 2)
    for row, logits in zip(classes, EXPECTED, strict=False):
        for text, best in zip(row, np.argsort(-logits), strict=False):
            value, index, label = (text.decode() if is_binary else text).split(":", 2)
            assert (int(index), label) == (best, AWKWARD_NAMES[best])
            assert float(value) == pytest.approx(logits[best], abs=1e-4)


def test_plain_json_needs_no_content_type_and_its_tensor_gets_no_parameters(client):
    reply = client(INFER, json.dumps(as_json()))
    (output,) = reply.body["outputs"]
    assert set(reply.body) == {"model_name", "model_version", "parameters", "outputs"}
    assert set(output) == {"name", "datatype", "shape", "data"}
    np.testing.assert_allclose(output["data"], EXPECTED[0], atol=1e-4)


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (as_json(name="input"), "'images'"),
        (as_json(datatype="FP32"), "UINT8"),
        (as_json(shape=[1, 3, *SIZE]), "56, 56, 3"),
        (as_json(shape=[0, *SIZE, 3], data=[]), "from 1"),
        (as_json(shape=[]), "'images'"),
        (as_json(shape=[2, *SIZE, 3]), "18816 values"),
        (as_json(parameters={"binary_data_size": 9408}), "0 came"),
        (as_json(parameters={"shared_memory_region": "a"}), "shared memory"),
        (as_json() | {"outputs": [{"name": "scores"}]}, "logits"),
        (as_json() | {"outputs": [{"name": "logits"}] * 2}, "repeated"),
        (as_json() | {"outputs": [{"name": "logits"}] * 2000}, "JSON objects"),
        ({"inputs": []}, "none"),
        ([], "KServe"),
    ],
)
def test_bad_request_is_400_with_the_reason(client, message, said):
    reply = client(INFER, json.dumps(message))
    assert reply.status == 400 and said in reply.body["error"]


def test_every_other_error_is_json_too(client):
    for status, reply in [
        (404, client("/v2/models/cats/infer", b"{}")),
        (404, client("/v2/repository/models/pets/unload", b"{}")),
        (415, client(INFER, b"{}", {"Content-Encoding": "zstd"})),
        (405, client(INFER)),
        (400, client(INFER, b"\xff\xd8")),
        (400, client(INFER, b"{}", {"Inference-Header-Content-Length": "-1"})),
        (400, client(INFER, b"not gzip", {"Content-Encoding": "gzip"})),
    ]:
        assert (reply.status, list(reply.body)) == (status, ["error"])


def test_float_input_and_several_outputs(tmp_path, files):
    pipeline.export(small_swin(), tmp_path / "maps", input="float", output="pyramid")
    backbone = vitforge.load(tmp_path / "maps", device="cpu")
    batch = backbone.model.as_input(PIXELS[:2])
    with running({"maps": backbone}) as client, triton.InferenceServerClient(client.address) as c:
        reply = c.infer("maps", inputs(batch, datatype="FP32"))
        for name, maps in zip(backbone.model.output_shapes, backbone.features(batch), strict=True):
            np.testing.assert_allclose(reply.as_numpy(name), maps, atol=1e-4)
        with pytest.raises(InferenceServerException, match="NaN"):
            c.infer("maps", inputs(batch * np.nan, datatype="FP32"))
        assert "not classes" in client("/v1/models/maps/classify", files[0]).body["error"]


def test_nested_data_must_follow_its_shape(client):
    two = {"shape": [2, *SIZE, 3]}
    for shape in ([-1], [2, -1], [2, -1, 3], [2, *SIZE, 3], [1, 2, *SIZE, 3]):
        reply = client(INFER, json.dumps(as_json(data=PIXELS[:2].reshape(shape).tolist(), **two)))
        logits = np.reshape(reply.body["outputs"][0]["data"], (2, -1))
        np.testing.assert_allclose(logits, EXPECTED[:2], atol=1e-4)
    planes, ragged = PIXELS[:2].transpose(0, 3, 1, 2), PIXELS[:2].tolist()
    ragged[1][5][0].append(ragged[1][5][1].pop())
    for data in (planes.tolist(), planes.reshape(2, 3, -1).tolist(), ragged):
        reply = client(INFER, json.dumps(as_json(data=data, **two)))
        assert reply.status == 400 and "nested" in reply.body["error"]


def test_raw_binary_request_is_one_image(client):
    headers = {"Inference-Header-Content-Length": "0"}
    reply = client(INFER, PIXELS[0].tobytes(), headers)
    length = int(reply.headers["Inference-Header-Content-Length"])
    result = triton.InferenceServerClient.parse_response_body(reply.body, header_length=length)
    np.testing.assert_allclose(result.as_numpy("logits"), EXPECTED[:1], atol=1e-4)
    for body in (b"", PIXELS[0].tobytes()[1:], PIXELS[0].astype("f4").tobytes()):
        assert client(INFER, body, headers).status == 400
