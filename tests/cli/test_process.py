"""What a command leaves behind as a process: its exit status, its files, and nothing else."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from tests.support.jobs import read_rows
from vitforge import host
from vitforge.cli import main
from vitforge.service.offline.cluster import Cluster

ROOT = Path(__file__).parents[2]
# The real command line and streams, around a verdict that costs nothing.
FAILING = """
import sys
from rich.console import Console
from vitforge.cli import commands, main
def parity(*_, **__):
    print("x" * int(sys.argv[1]))
    Console().print("fail")
    print("why", file=sys.stderr)
    return commands.BY_VERDICT["fail"]
commands.parity = parity
sys.exit(main(["parity", "bundle", "--images", "images"]))
"""


@pytest.fixture
def no_reader():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, **options).returncode


@pytest.mark.parametrize(
    "script",
    [
        "from vitforge.cli import main; main(['predict', *sys.argv[1:], '--device', 'cpu'])",
        "import vitforge; vitforge.load(sys.argv[1], device='cpu').predict(sys.argv[2:])",
    ],
)
def test_nothing_is_written_under_an_empty_home(named_original, images, tmp_path, script):
    # Nothing is inherited: ONNX Runtime keeps quiet by itself where it finds CI's variables.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    script = f"import os, sys; {script}; assert 'onnxruntime' in sys.modules; "
    script += "assert os.environ['RAY_USAGE_STATS_ENABLED'] == '0'"
    assert python("-c", script, named_original, images / "000.png", env=environment) == 0
    assert not list(tmp_path.iterdir())


def test_ray_workers_are_told_to_send_no_telemetry():
    ray = MagicMock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 1}}])
    Cluster(ray, ("bundle", None, None, "cpu"))
    variables = ray.remote.call_args.kwargs["runtime_env"]["env_vars"]
    assert variables.items() >= host.NO_TELEMETRY.items()


@pytest.mark.parametrize("size", [1, 100_000])
def test_failure_is_exit_1_with_nobody_reading(no_reader, size):
    assert python("-c", FAILING, size, stdout=no_reader, stderr=no_reader) == 1


def test_job_writes_its_output_whatever_its_streams(named_original, images, tmp_path, no_reader):
    command = [sys.executable, "-m", "vitforge", "predict", named_original, images, "-o"]
    for name, closing in (("closed", "2>&- >&-"), ("unread", "")):
        shell = ["sh", "-c", f'"$@" {closing}', "sh", *command, tmp_path / f"{name}.jsonl"]
        assert subprocess.run(shell, cwd=ROOT, stderr=no_reader).returncode == 0
        assert len(read_rows(tmp_path / f"{name}.jsonl")) == 40


def test_printing_stops_when_its_reader_has_gone(named_original, images, no_reader):
    command = ["-u", "-m", "vitforge", "predict", named_original, images]
    assert python(*command, stdout=no_reader) == 141


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_result_that_cannot_be_written_is_exit_2(named_original, images):
    with open("/dev/full", "w") as full:
        command = ["-m", "vitforge", "predict", named_original, images / "000.png", "--json"]
        assert python(*command, stdout=full) == 2


def test_full_disk_is_explained(monkeypatch, capsys):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("vitforge.pipeline.bench", full)
    monkeypatch.setenv("TMPDIR", "/scratch")
    assert main(["bench", "bundle"]) == 2
    assert "temporary folder, /scratch, or set TMPDIR" in capsys.readouterr().err


def test_no_report_overwrites_a_file_of_the_users_or_takes_a_url(
    calibrated, images, tmp_path, monkeypatch, capsys, no_gpu
):
    monkeypatch.chdir(tmp_path)
    Path("labels.txt").write_text("mine")
    parity = ["parity", str(calibrated), "--images", str(images), "--precision", "fp32"]
    reports = [[*parity, "--junit"], [*parity, "--show-flips"], ["report", str(calibrated), "-o"]]
    for command in reports:
        for file, said in (("labels.txt", "left as it is"), ("labels.txt/x", "not a folder")):
            assert main([*command, file]) == 2
            assert said in capsys.readouterr().err
    for command in [*reports, ["triton-repo", str(calibrated)]]:
        assert main([*command, "s3://bucket/x"]) == 2
        assert "URL" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["calibrated", "labels.txt"]
    assert Path("labels.txt").read_text() == "mine"
    for _ in range(2):
        assert main([*parity, "--junit", "new/junit.xml"]) == 0
    assert "<testcase" in Path("new/junit.xml").read_text()
