from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.serving import eventually, multipart, stalled

CLASSIFY = "/v1/models/pets/classify"


def assert_same(answer, prediction):
    assert [each["index"] for each in answer] == prediction.indices
    assert [each["label"] for each in answer] == prediction.labels
    shares = [each["probability"] for each in answer]
    assert shares == pytest.approx(prediction.probabilities, abs=1e-5)


def test_one_file_or_many_in_order(client, pets, files):
    (answer,) = client(CLASSIFY, files[0]).body["predictions"]
    assert_same(answer, pets.predict(files[:1])[0])
    answers = client(CLASSIFY, *multipart([("same name", f) for f in files], top_k=2))
    for answer, right in zip(answers.body["predictions"], pets.predict(files, 2), strict=True):
        assert_same(answer, right)
    assert len(client(f"{CLASSIFY}?top_k=99", files[0]).body["predictions"][0]) == 10


def test_seven_good_requests_share_batches_and_the_truncated_one_gets_400(client, pets, files):
    bodies = [*files[:3], files[3][:500], *files[4:8]]
    with ThreadPoolExecutor(8) as pool:
        with stalled(pets):
            calls = [pool.submit(client, CLASSIFY, body) for body in bodies]
            assert calls[3].result().status == 400
            eventually(lambda: client.metric("vitforge_queue_depth") == 7)
        replies = [call.result() for call in calls]
    del replies[3], bodies[3]
    for reply, right in zip(replies, pets.predict(bodies), strict=True):
        assert_same(reply.body["predictions"][0], right)
    assert (
        client.metric("vitforge_batch_size_sum") == 7 > client.metric("vitforge_batch_size_count")
    )
    assert client.metric("vitforge_request_latency_seconds_count") == 8
    assert client.metric("vitforge_queue_depth") == client.metric("vitforge_queued_bytes") == 0


def test_bad_input_is_named(client, files):
    body, headers = multipart([("a.png", files[0]), ("b.png", b"text")])
    for said, reply in [
        ("Image 2 (b.png) is not an image", client(CLASSIFY, body, headers)),
        ("cannot be read", client(CLASSIFY, body[:900], headers)),
        ("cannot be read", client(CLASSIFY, body, {"Content-Type": "multipart/form-data"})),
        ("no image", client(CLASSIFY, *multipart([], top_k=1))),
        ("not an image", client(CLASSIFY, b"")),
        ("top_k", client(f"{CLASSIFY}?top_k=0", files[0])),
    ]:
        assert reply.status == 400 and said in reply.body["error"]


def test_a_path_or_url_in_a_request_is_only_bytes(client, images):
    for text in (str(images / "000.png"), (images / "000.png").as_uri(), f"{client.url}/"):
        assert "not an image" in client(CLASSIFY, text.encode()).body["error"]
        assert "not an image" in client(CLASSIFY, *multipart([], url=text)).body["error"]
