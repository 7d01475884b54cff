"""Jobs over a real S3 server, moto's, on the loopback address and through s3fs."""

from pathlib import Path

import pytest

from tests.support.jobs import answers, error_kinds
from tests.support.s3 import s3_bucket
from vitforge.cli import main
from vitforge.errors import InputError

KEYS = ["a//b/1.png", "a/0.png", "c::d/2::x.png", "private/3.png", "é %2F+.png"]


@pytest.fixture
def s3(predict, monkeypatch):
    """`s3://photos/set` has KEYS. Any request that mentions `forbidden` is answered with 403."""
    with s3_bucket("photos", monkeypatch) as state:
        client = state.client
        state.put = lambda key, data: client.put_object(
            Bucket="photos", Key=f"set/{key}", Body=data
        )
        state.delete = lambda key: client.delete_object(Bucket="photos", Key=f"set/{key}")
        for number, key in enumerate(KEYS):
            state.put(key, Path(f"set/{number}.png").read_bytes())
        state.put("a/", b"")  # the marker that S3's console makes for a folder
        predict("set", "right.jsonl")
        state.right = list(answers("right.jsonl").values())
        yield state


def test_every_key_has_its_row_however_it_is_named(predict, s3):
    urls = [f"s3://photos/set/{key}" for key in KEYS]
    Path("list.txt").write_text("\n".join(urls), "utf-8")
    names = ["s3://photos", "s3://photos/set/", "s3://photos/**/*.png", urls, "list.txt"]
    for number, name in enumerate(names):
        predict(name, f"{number}.jsonl")
        assert answers(f"{number}.jsonl") == dict(zip(urls, s3.right[:5], strict=True))
        assert predict(name, "0.jsonl").resumed == 5
    assert predict("s3://photos/set/c::d", "one.jsonl").images == 1


@pytest.mark.parametrize("name", ["s3://photos/set", "s3://photos/set/**/*.png"])
def test_forbidden_subfolder_is_an_error_until_it_opens(predict, s3, named_original, name):
    s3.forbidden = "private"
    assert main(["predict", str(named_original), name, "-o", "out.jsonl"]) == 2
    failed = [path for path, kind in error_kinds("out.jsonl") if kind]
    assert (failed, len(answers("out.jsonl"))) == (["s3://photos/set/private"], 5)
    with pytest.raises(InputError, match="cannot be listed"):
        predict("s3://photos/set/private", "other.jsonl")
    s3.forbidden = None
    result = predict(name, "out.jsonl")
    assert (result.images, result.resumed, result.failed_reads) == (5, 4, 0)


def test_changed_and_deleted_objects(predict, s3):
    Path("list.txt").write_text(url := "s3://photos/set/a/0.png")
    predict("s3://photos/set", "out.jsonl")
    s3.put("a/0.png", Path("set/4.png").read_bytes())
    assert predict("list.txt", "out.jsonl").resumed == 4
    assert answers("out.jsonl")[url] == s3.right[4]
    s3.delete("private/3.png")
    assert predict("s3://photos/set", "out.jsonl").resumed == 5
    marked = [row for row in error_kinds("out.jsonl") if row[1]]
    assert marked == [("s3://photos/set/private/3.png", "stale")]
