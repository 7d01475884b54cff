import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet
import pytest

import vitforge
from tests.support.jobs import assert_same_rows, many_images, read_rows
from vitforge.cli import main
from vitforge.errors import InputError
from vitforge.service.offline.journal import open_journal


def test_three_formats_hold_the_same_rows(predict, pets):
    for suffix in ("jsonl", "csv", "parquet"):
        result = predict("set", f"new/out.{suffix}", top_k=2)
        assert (result.images, result.bad_images, result.failed_reads) == (6, 1, 0)
    *rows, bad = read_rows("new/out.jsonl")
    for row, right in zip(rows, pets.predict([f"set/{n}.png" for n in range(5)], 2), strict=True):
        assert (row["indices"], row["labels"]) == (right.indices, right.labels)
    assert (bad["path"], bad["error_kind"]) == ("set/bad.png", "image")
    stored = pyarrow.parquet.read_table("new/out.parquet").to_pylist()
    assert_same_rows([{k: v for k, v in row.items() if v} for row in stored], [*rows, bad])
    with open("new/out.csv", encoding="utf-8", newline="") as file:
        *table, last = csv.DictReader(file)
    assert [(r["path"], int(r["index_2"]), r["label_1"]) for r in table] == [
        (r["path"], r["indices"][1], "'" + r["labels"][0]) for r in rows
    ]
    assert last["error"] == bad["error"]


def test_names_stay_text_in_a_spreadsheet(predict):
    names = ["=1+1.png", "@a.png", "+a.png", "-a.png", "\ta.png", "0012", "'a.png", 'a,"\n;=b.png']
    for name in (*names, os.fsdecode(b"\xff.png")):
        shutil.copy("set/0.png", name)
    Path("=bad.png").touch()
    predict([*names, os.fsdecode(b"\xff.png"), "=bad.png"], "out.csv")
    with open("out.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    quoted = [f"'{name}" for name in names[:-1]]
    assert [row["path"] for row in rows] == [*quoted, names[-1], "\\xff.png", "'=bad.png"]
    assert rows[-1]["error"].startswith("'=bad.png")


def test_running_again_adds_new_and_changed_images_once_each(predict, tmp_path):
    predict(["set/0.png", "set/1.png", "./set/0.png", "set/bad.png"], "out.jsonl")
    shutil.copy("set/2.png", "set/bad.png")
    os.remove("set/1.png")
    result = predict(["set", tmp_path / "set"], "out.jsonl")
    rows = read_rows("out.jsonl")
    assert [Path(row["path"]).stem for row in rows] == ["0", "1", "bad", "2", "3", "4"]
    assert [row.get("error_kind") for row in rows] == [None, "stale", None, None, None, None]
    assert (result.resumed, result.bad_images, rows[2]["indices"]) == (2, 0, rows[3]["indices"])


def test_results_of_different_jobs_never_mix(predict, deployed):
    vitforge.predict(deployed, "set/0.png", "out.jsonl", precision="fp32")
    before = Path("out.jsonl").read_bytes()
    for said, other in [
        ("another model", predict),
        ("another model", partial(vitforge.predict, deployed, precision="int8")),
        ("--top-k 5", partial(vitforge.predict, deployed, precision="fp32", top_k=1)),
    ]:
        with pytest.raises(InputError, match=said):
            other("set", "out.jsonl")
    assert Path("out.jsonl").read_bytes() == before
    os.remove("out.jsonl")
    assert predict("set", "out.jsonl").resumed == 0


def test_no_file_of_the_users_is_lost(predict):
    Path("mine.csv").write_text("mine")
    with pytest.raises(InputError, match="left as it is"):
        predict("set", "mine.csv")
    predict("set", "out.csv")
    whole = Path("out.csv").read_text()
    Path("out.csv").write_text("edited")
    predict("set", "out.csv")
    assert [p.read_text() for p in sorted(Path().glob("*.csv*")) if ".progress" not in p.name] == [
        "mine",
        whole,
        "edited",
    ]


def test_second_job_on_one_output_is_refused(predict):
    with open_journal(Path("out.csv")), pytest.raises(InputError, match="another job"):
        predict("set", "out.csv")


def test_failed_read_is_retried_also_on_resume_and_is_not_a_bad_image(predict):
    failures, asked = Counter({"/0.png": 2, "/1.png": 3, "/2.png": 3}), Counter()
    for file in Path("set").iterdir():
        os.utime(file, (1e9, 1e9))  # a time of this very second would be no proof of a version

    class Flaky(SimpleHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0]
            asked[name] += 1
            if asked[name] > failures[name]:
                return super().do_GET()
            if name == "/1.png":
                return self.send_error(500)
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\n\x89PNG cut short")
            return None

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory="set")) as storage:
        threading.Thread(target=storage.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{storage.server_port}/{n}.png?v=1" for n in (0, 1, 2, "bad")]
        predict(urls, "out.jsonl")
        kinds = [row.get("error_kind") for row in read_rows("out.jsonl")]
        assert kinds == [None, "read", "read", "image"]
        assert predict(urls, "out.jsonl").failed_reads == 0
        storage.shutdown()
    assert asked == {"/0.png": 3, "/1.png": 4, "/2.png": 4, "/bad.png": 1}
    assert [row["path"] for row in read_rows("out.jsonl")] == urls


def test_command_takes_paths_after_options_and_reports_bad_images(predict, named_original, capsys):
    assert main(["predict", str(named_original), "-o", "out.csv", "set", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["bad_images"] == 1
    for options, said in ((["-o", "out.xlsx"], ".parquet"), (["--ray"], "-o")):
        assert main(["predict", str(named_original), "set", *options]) == 2
        assert said in capsys.readouterr().err


def test_killed_at_20_random_moments(named_original, images, tmp_path):
    folder = many_images(images, tmp_path / "many", 3000)
    vitforge.predict(named_original, folder, tmp_path / "calm.jsonl")
    output, chance = tmp_path / "killed.jsonl", random.Random(0)
    command = [sys.executable, "-m", "vitforge", "predict", named_original, folder, "-o", output]
    kills, calm = 0, read_rows(tmp_path / "calm.jsonl")
    while kills < 20:
        with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
            # Some die while the list is being entered, and the rest amid the results.
            mark = b"Running" if chance.random() < 0.3 else b"Classifying"
            any(mark in line for line in job.stderr)
            time.sleep(chance.uniform(0, 0.25))
            job.kill()
        kills += job.returncode == -signal.SIGKILL
        assert job.returncode == -signal.SIGKILL or output.exists()
        if output.exists():  # it got to the end: check it, and start another
            assert_same_rows(read_rows(output), calm)
            output.unlink()
    vitforge.predict(named_original, folder, output)
    assert_same_rows(read_rows(output), calm)


def test_killed_while_writing_the_output(predict, named_original):
    script = (
        "import os, sys, vitforge; os.replace = lambda *_: os._exit(9); "
        "vitforge.predict(sys.argv[1], 'set', 'out.parquet', device='cpu')"
    )
    assert subprocess.run([sys.executable, "-c", script, named_original]).returncode == 9
    assert not Path("out.parquet").exists()
    assert predict("set", "out.parquet").resumed == 6
    assert sorted(os.listdir()) == ["out.parquet", "out.parquet.progress", "set"]
