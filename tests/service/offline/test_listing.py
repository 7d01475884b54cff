import os
import shutil
from pathlib import Path

import fsspec
import pytest

from vitforge.errors import InputError
from vitforge.service.offline.listing import Listing
from vitforge.service.offline.storage import Storages

NAMES = ["a/1.jpg", "a/é 2.PNG", "a-b/3.jpg", "c [1].jpg"]
JUNK = ["a/._1.jpg", "a/README.txt", ".cache/4.jpg", "__MACOSX/5.jpg"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES + JUNK:
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def listed(*paths, lists=()):
    return [entry.path.removeprefix("set/") for entry in Listing(paths, lists)]


def test_folders_globs_and_files_in_the_order_given():
    assert listed("set") == NAMES
    assert listed("set/c [1].jpg", "set/a*/*", "set/a/1.jpg") == [NAMES[3], *NAMES[:3], NAMES[0]]
    assert listed("set/a*/**") == listed("set/a*") == NAMES[:3]
    assert listed("set/a/README.txt", "set/a-b") == ["a/README.txt", NAMES[2]]
    for missing, said in (("sat", "does not exist"), ("set/*.png", "holds no images")):
        with pytest.raises(InputError, match=said):
            listed("set", missing)


def test_object_storage_lists_as_a_disk_does():
    storage = fsspec.filesystem("memory")
    storage.pipe({f"/listed/{name}": b"x" for name in NAMES + JUNK})
    for url, names in (("", NAMES), ("/a/*", NAMES[:2]), ("/c [1].jpg", NAMES[3:])):
        found = listed(f"memory://listed{url}")
        assert [path.partition("listed/")[2] for path in found] == names
        assert all(map(storage.exists, found))
    for url in ("memory://nothing", "sp3://bucket"):
        with pytest.raises(InputError, match=url):
            listed(url)


def test_images_inside_an_archive():
    archive = shutil.make_archive("photos", "zip", "set")
    for inner, names in (("", NAMES), ("a/*", NAMES[:2])):
        entries = Listing([f"zip://{inner}::{archive}"])
        assert [Storages().fetch(entry)[0].data.decode() for entry in entries] == names


@pytest.mark.parametrize(
    "text",
    [
        "a/é 2.PNG\na/1.jpg",
        "set/a/é 2.PNG\n./set/a/1.jpg\n",
        '\ufeff"a\\e\u0301 2.PNG"\r\n\r\n# a note\r\n a/1.jpg \r\n',
    ],
)
def test_list_file_as_people_save_it(text):
    Path("set/list.txt").write_bytes(text.encode())
    assert listed("set/list.txt") == listed(lists=["set/list.txt"]) == [NAMES[1], NAMES[0]]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("a/1.jpg".encode("utf-16"), "UTF-8"),
        ("a/1.jpg".encode("utf-16-le"), "UTF-8"),
        (b"a/1.jpg 7\n", "'a/1.jpg 7'"),
        (b"c [1].jpg\n", "both"),
    ],
)
def test_unclear_list_file_names_the_cause(data, said):
    Path("c [1].jpg").write_text("another")
    Path("set/list.txt").write_bytes(data)
    with pytest.raises(InputError, match=said):
        listed("set/list.txt")


def test_list_keeps_missing_images_and_takes_urls():
    Path("list.txt").write_text(f"gone.jpg\nmemory://a.jpg\n{os.path.abspath('set/a/1.jpg')}\n")
    assert [entry.size for entry in Listing(["list.txt"])] == [None, None, 7]
