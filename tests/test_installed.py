"""vitforge as users get it: installed by pip, and run outside the checkout."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.miniatures import small_swin
from tests.support.readme import ROOT, readme_steps
from tests.support.serving import Client
from vitforge.models import save_checkpoint

pytestmark = pytest.mark.install


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", with_pip=False)
        (folder / "venv/bin/pip").write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -m pip --python "{folder}/venv/bin/python" "$@"\n'
        )
        (folder / "venv/bin/pip").chmod(0o755)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        kept = {
            k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VITFORGE", "MAKE"))
        }
        path = f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"
        self._options = {"env": kept | {"PATH": path}, "shell": True, "text": True, "cwd": folder}

    def run(self, line, status=0, **options):
        done = subprocess.run(line, capture_output=True, **self._options | options)
        assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    @contextmanager
    def serving(self, line):
        with subprocess.Popen(
            f"exec {line} --port 0", stderr=subprocess.PIPE, **self._options
        ) as server:
            try:
                yield Client(next(x.split()[-1] for x in server.stderr if x.startswith("Serving")))
            finally:
                server.terminate()
                server.communicate()
        assert server.returncode == 0


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    folder = tmp_path / "source"
    for name in ("vitforge", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", "Makefile"):
        shutil.copy2(ROOT / name, folder)
    return folder


def test_readme_from_top_to_bottom(source, images, calibration_images, tmp_path):
    """A miniature stands in for swin_tiny, whose own line test_swin_tiny.py runs."""
    here = Environment(tmp_path)
    # Borrowing this environment's packages spares downloading torch again.
    (here.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    save_checkpoint(small_swin(), weights := tmp_path / "small.safetensors")
    model = f"{weights} --preprocess timm"
    (tmp_path / "calibration").symlink_to(calibration_images)
    (tmp_path / "val").symlink_to(images)
    (tmp_path / "val.txt").write_text("000.png 0\n001.png 1\n")
    shutil.copy(images / "000.png", tmp_path / "photo.jpg")

    said, address = {}, None
    with ExitStack() as servers:
        for language, text in readme_steps():
            line = text.partition("  #")[0].strip().replace("swin_tiny", model)
            if language == "python":
                said["python"] = here.run(shlex.join(["python", "-c", text]))
            elif line.startswith("vitforge serve"):
                address = servers.enter_context(here.serving(line)).address
            elif line.startswith("curl"):
                assert address and "localhost:8000" in line
                said["curl"] = here.run(line.replace("localhost:8000", address) + " --silent")
            elif line.startswith("make"):
                # Told that its environment is ready. `make test` is what is running now.
                ready = f"VENV={sys.prefix} -o {sys.prefix}/has-demo -o {sys.prefix}/has-dev"
                said[line] = here.run(f"{line} {ready} MODEL='{model}' ARGS=--version", cwd=source)
            else:
                said[line] = here.run(line, cwd=source if line.startswith("pip") else tmp_path)
    assert str(here.packages) in here.run("python -c 'import vitforge; print(vitforge.__file__)'")
    assert repr(json.loads(said["curl"])["predictions"][0][0]["label"]) in said["python"]
    assert "pass" in said["make demo"] and (tmp_path / "swin-t" / "report.html").exists()
    assert len((tmp_path / "classes.csv").read_text().splitlines()) == 1 + 40


def test_runtime_alone_from_a_git_url_and_from_a_wheel(source, calibrated, images, tmp_path):
    here = Environment(tmp_path)
    here.run("git init -q && git add .", cwd=source)
    here.run("git -c user.name=test -c user.email=test@example.com commit -qm a", cwd=source)
    here.run(f"{sys.executable} -m build --wheel", cwd=source)
    (wheel,) = (source / "dist").iterdir()
    for origin in (f"git+file://localhost{source}", wheel.as_uri()):
        here.run("pip uninstall --yes vitforge")
        here.run(f"pip install --no-compile 'vitforge[runtime-cpu] @ {origin}'")
        here.run("python -c 'import torch'", status=1)
        (calibrated / "report.html").unlink(missing_ok=True)
        assert "against fp32.onnx" in here.run(
            f"vitforge deploy calibrated --eval {images} --precision fp32"
        )
        assert (calibrated / "report.html").exists()
        with here.serving("vitforge serve calibrated") as client:
            assert client("/").status == client("/page.js").status == 200
            picture = (images / "000.png").read_bytes()
            answers = client("/v1/models/calibrated/classify", picture).body["predictions"]
        here.run("vitforge pack calibrated packed")
        with here.serving("vitforge serve packed") as client:
            assert client("/v1/models/packed/classify", picture).body["predictions"] == answers
        here.run("vitforge triton-repo calibrated repository")
        here.run(f"vitforge predict calibrated {images} -o out.parquet")
        for extra, command in {
            "cpu": "export swin_tiny -o new",
            "ray": f"predict calibrated {images} -o out.csv --ray",
            "openvino": "build calibrated --backend openvino",
            "nvjpeg": f"deploy calibrated --eval {images} --gpu-decode",
        }.items():
            said = here.run(f"vitforge {command}", status=2)
            assert f"pip install 'vitforge[{extra}] @ {origin}" in said
