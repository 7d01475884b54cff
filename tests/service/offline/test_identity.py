"""A job knows each input by where it really is, and accounts for every one."""

import gzip
import os
import shutil
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.jobs import answers, error_kinds, read_rows
from vitforge.errors import InputError
from vitforge.service.offline import listing


def copy(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


@pytest.mark.parametrize("name", ["cam", "cam/*.png", "zip://::cam.zip"])
def test_one_name_from_two_folders_is_two_inputs(predict, tmp_path, monkeypatch, name):
    predict("set", "right.jsonl")
    for number, day in enumerate(["mon", "tue"]):
        # Padding after a PNG's end is ignored, so the two have one size and one time.
        (file := tmp_path / day / "cam" / "a.png").parent.mkdir(parents=True)
        file.write_bytes((tmp_path / f"set/{number}.png").read_bytes().ljust(50_000, b"\0"))
        os.utime(file, (1e9, 1e9))
        monkeypatch.chdir(tmp_path / day)
        shutil.make_archive("cam", "zip", "cam")
        predict(name, "../all.jsonl")
    found, right = answers("../all.jsonl"), answers("../right.jsonl")
    assert list(found.values()) == [right["set/0.png"], right["set/1.png"]]
    monday, tuesday = found
    assert str(tmp_path / "mon") in monday and str(tmp_path) not in tuesday
    assert predict(name, "../all.jsonl").resumed == 2


def test_rows_of_vanished_and_changed_inputs_are_marked(predict):
    os.remove("set/bad.png")
    predict("set", "out.jsonl")
    before = answers("out.jsonl")
    os.rename("set/0.png", "set/new.png")
    os.rename("set/1.png", "away.png")
    shutil.copy("set/3.png", "set/2.png")
    result = predict("set/new.png", "out.jsonl")
    assert [kind for _, kind in error_kinds("out.jsonl")] == ["stale"] * 3 + [None] * 3
    assert (result.stale, result.failed_reads) == (3, 0)
    assert answers("out.jsonl") == before | {"set/new.png": before["set/0.png"]}
    os.rename("away.png", "set/1.png")
    assert (predict("set", "out.jsonl").stale, answers("out.jsonl")["set/2.png"]) == (
        1,
        before["set/3.png"],
    )


@pytest.mark.parametrize("name", ["tree", "tree/**/*.png", "tree/**", "tree/*"])
def test_loop_is_one_row_and_what_cannot_be_read_is_named(predict, monkeypatch, name):
    copy("set/0.png", "tree/b/0.png")
    copy("set/0.png", "tree/locked/0.png")
    for link, target in (("b/up", ".."), ("b/self", "."), ("a", "b"), ("dead", "nowhere")):
        os.symlink(target, f"tree/{link}")
    os.mkfifo("tree/pipe.png")

    def scandir(folder, real=os.scandir):  # permissions do not bind root
        if str(folder).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert predict(name, "out.jsonl").failed_reads == 3
    failed = [(f"tree/{each}", "read") for each in ("dead", "locked", "pipe.png")]
    assert error_kinds("out.jsonl") == [("tree/b/0.png", None), *failed]
    os.remove("tree/dead")
    os.remove("tree/pipe.png")
    predict(name, "out.jsonl")
    assert error_kinds("out.jsonl") == [("tree/b/0.png", None), ("tree/locked/0.png", None)]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archive_is_not_opened_again_for_each_image(predict, monkeypatch, kind):
    names = [f"{number}/a::b.png" for number in range(60)]
    for number, name in enumerate(names):
        copy(f"set/{number % 5}.png", f"many/{name}")
    shutil.make_archive("many", kind, "many", ".")
    predict("many", "right.jsonl")
    opened, reader = [], {"zip": zipfile.ZipFile, "tar": tarfile.TarFile}[kind]
    real = reader.__init__
    monkeypatch.setattr(reader, "__init__", lambda *a, **k: opened.append(1) or real(*a, **k))
    assert predict(f"{kind}://::many.{kind}", "out.jsonl").images == 60
    assert len(opened) == 2  # to list it, and to read it
    assert list(answers("out.jsonl").values()) == list(answers("right.jsonl").values())


def test_compressed_tar_is_not_decompressed_again_for_each_image(predict, monkeypatch):
    names = [f"{number:02}.png" for number in range(60)]
    with tarfile.open("many.tar.gz", "w:gz") as archive:
        for name in reversed(names):
            archive.add(f"set/{int(name[:2]) % 5}.png", name)
    rewinds, real = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(1) or real(self))
    predict("tar://::many.tar.gz", "out.jsonl")
    predict("set", "right.jsonl")
    assert list(answers("out.jsonl").values()) == list(answers("right.jsonl").values())[:5] * 12
    assert len(rewinds) <= 3


def test_full_temporary_folder_is_explained(predict, monkeypatch):
    monkeypatch.setattr(listing, "_SCHEMA", "PRAGMA max_page_count = 8;" + listing._SCHEMA)
    Path("list.txt").write_text("set/0.png\n" * 2000)
    with pytest.raises(InputError, match=r"disk is full.*set TMPDIR"):
        predict("list.txt", "out.jsonl")


def test_database_of_the_users_is_not_taken_for_progress(predict):
    with closing(sqlite3.connect("out.csv.progress")) as db:
        db.execute("CREATE TABLE images (mine)")
    before = Path("out.csv.progress").read_bytes()
    with pytest.raises(InputError, match="left as it is"):
        predict("set", "out.csv")
    assert Path("out.csv.progress").read_bytes() == before


def test_progress_of_the_first_release_is_resumed(predict, pets):
    predict("set", "right.jsonl")

    def record(path, settled=1):
        status = os.stat(path)
        row = f'{{"path":"{path}","indices":[7],"labels":["kept"],"probabilities":[1.0]}}'
        version = f"{status.st_size} {status.st_mtime_ns}"
        return path.encode(), os.path.abspath(path).encode(), version, settled, row.encode()

    os.symlink("set", "alias")
    url = b"https://127.0.0.1/a.png?sig=hunter2"
    records = [record("set/0.png"), record("alias/0.png"), record("set/1.png", settled=0)]
    records += [record("set/2.png"), (url, url, "", 1, records[0][-1].replace(b"set/0.png", url))]
    with closing(sqlite3.connect("out.jsonl.progress")) as db, db:
        db.executescript(
            "CREATE TABLE job (model, top_k); CREATE TABLE written (sha256 PRIMARY KEY, renamed);"
            "CREATE TABLE images (id INTEGER PRIMARY KEY, path UNIQUE, location UNIQUE, size, "
            "version, listed DEFAULT 1, settled DEFAULT 0, error_kind, row)"
        )
        db.execute("INSERT INTO job VALUES (?, 5)", [pets.fingerprint])
        insert = "INSERT INTO images (path, location, version, settled, row) VALUES (?, ?, ?, ?, ?)"
        db.executemany(insert, records)
    os.utime("set/2.png", (1e9, 1e9))
    assert predict("set", "out.jsonl").resumed == 2
    kept = {"set/0.png": [1], "https://127.0.0.1/a.png?sig=***": [1]}
    assert answers("out.jsonl") == answers("right.jsonl") | kept
    assert len(read_rows("out.jsonl")) == 7
    assert b"hunter2" not in Path("out.jsonl.progress").read_bytes()
