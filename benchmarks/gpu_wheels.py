"""Download the wheels that the GPU check needs and an offline GPU machine lacks.

    python -m benchmarks.gpu_wheels [--python 3.12] [PACKAGE ...]

By default they are the small packages that a PyTorch image comes without. Name any others that
the check reports missing. Their own requirements are not followed, since those include torch.
"""

import argparse
import configparser
import importlib
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "gpu-check-wheels"
USUALLY_MISSING = (
    *("msgspec", "pillow-heif", "onnx-ir", "ml-dtypes", "prometheus-client", "onnxscript"),
    *("pytest-xdist", "execnet"),
)
# Besides vitforge's own requirements.
ALSO_NEEDED = ("torch", "timm", "triton", "cuda-bindings", "pytest", "hypothesis")


def download(packages: list[str], python: str, machine: str, folder: Path) -> int:
    # pip matches each glibc version exactly, so every one up to 2.28 has to be named.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    return _pip(
        *("download", "--no-deps", "--only-binary=:all:", "--python-version", python),
        *(f"--platform={tag}_{machine}" for tag in tags),
        *("--dest", str(folder), *packages),
    )


def install_missing(folder: Path, site: Path) -> None:
    """Put into `site`, and on sys.path, each package of `folder` that this machine lacks.

    The machine's own environment is not changed, and its own versions are the ones that are used.
    """
    site.mkdir(exist_ok=True)
    sys.path.append(str(site))
    names = {wheel.name.partition("-")[0] for wheel in folder.glob("*.whl")}
    if wanted := sorted(name for name in names if not _is_installed(name)):
        offline = ("--no-index", "--no-deps", "--find-links", str(folder))
        if _pip("install", "--quiet", *offline, "--target", str(site), *wanted):
            sys.exit(f"The wheels in {folder} do not suit this Python. Download them again.")
        importlib.invalidate_caches()


def missing_packages() -> list[str]:
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    own = re.findall(r"^[\w.-]+", setup["options"]["install_requires"], re.MULTILINE)
    missing = [name for name in (*own, *ALSO_NEEDED) if not _is_installed(name)]
    has_onnxruntime = any(map(_is_installed, ("onnxruntime", "onnxruntime-gpu")))
    return missing if has_onnxruntime else [*missing, "onnxruntime"]


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def _pip(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", "pip", *arguments]).returncode


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("packages", nargs="*", help="more packages to download")
    add("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    add("--machine", default="x86_64", help="its processor (default: %(default)s)")
    add("--wheels", type=Path, default=WHEELS, help="the folder to download them to")
    options = parser.parse_args()
    packages = [*USUALLY_MISSING, *options.packages]
    if status := download(packages, options.python, options.machine, options.wheels):
        return status
    size = sum(wheel.stat().st_size for wheel in options.wheels.glob("*.whl"))
    print(f"{options.wheels} holds {size / 2**20:.0f} MiB. Copy it with the source folder.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
