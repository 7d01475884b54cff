"""What this machine's processor and NVIDIA driver are, and which optional packages it has."""

import ctypes
import errno
import importlib
import json
import math
import os
import platform
import re
import shlex
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from vitforge.errors import InputError, UnavailableError

CORES_VARIABLE = "VITFORGE_CORES"
# The errors of a full disk, a full quota and a limit on a file's size.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# These packages report to their makers unless told not to. Each reads its variable as it starts.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# `docker run --cpus` and Kubernetes' limits leave every core visible, and ration time on them.
_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Each of these has a twin for CUDA 12 drivers, whose name ends in -cu12.
_CUDA_EXTRAS = ("gpu", "runtime-gpu", "tensorrt", "tensorrt-rtx")
# The features that decide which kernels ONNX Runtime picks, and so an engine's results and speed.
_KERNEL_FEATURES = (
    *("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx_vnni_int8", "amx_int8"),
    *("asimddp", "i8mm", "sve", "sme"),
)


def core_count() -> int:
    """The cores that this process may use: VITFORGE_CORES, or else all that its container has."""
    if stated := os.environ.get(CORES_VARIABLE):
        if not stated.isdecimal() or not int(stated):
            raise InputError(f"{CORES_VARIABLE} is {stated!r}. Set it to 1 or more, or unset it.")
        return int(stated)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _QUOTA.read_text().split() if _QUOTA.exists() else ("max", "1")
    return min(cores or 1, sys.maxsize if quota == "max" else math.ceil(int(quota) / int(period)))


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def cpu_kind() -> str:
    """The architecture and its vector features, such as `x86_64 avx2`."""
    flags = (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()
    features = [name for name in _KERNEL_FEATURES if name in flags] if flags else [cpu_name()]
    return " ".join([platform.machine(), *features])


def cpu_description() -> str:
    return f"{cpu_name()} ({cpu_kind()}), {core_count()} cores"


def has_nvidia_gpu() -> bool:
    """Whether Linux offers this process one, working or not. It needs no package or CUDA call."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


@cache
def driver_cuda_version() -> tuple[int, int] | None:
    """The latest CUDA that the NVIDIA driver runs, as nvidia-smi shows it. None with no driver.

    It goes without cuda-bindings, since it decides which of those to install.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    if driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int())):
        return None
    return version.value // 1000, version.value % 1000 // 10


def turn_off_telemetry() -> None:
    """For this process and those that it starts."""
    os.environ.update(NO_TELEMETRY)


def require(module: str, purpose: str, remedy: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    turn_off_telemetry()
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs {module}, which cannot be imported ({error}). {remedy}"
        ) from error


def is_url(text: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]*://", text) is not None


def local_path(place: str | os.PathLike[str]) -> Path | None:
    """The folder or file that `place` names on this machine, or None if it is another's URL."""
    text = re.sub(r"^(file|local)://", "", os.fspath(place))
    return None if is_url(text) else Path(text)


def require_local(path: Path) -> None:
    # Path has turned a URL's `//` into `/`.
    if re.match(r"[\w+.:-]{2,}:(/|$)", str(path)):
        raise InputError(
            "An output cannot be a URL, since vitforge writes only to this machine's disks. Name "
            "a local path, and copy it there afterwards."
        )


def install_extra(*extras: str) -> str:
    """vitforge is not on PyPI, so the line names the wheel or repository that this came from."""
    origin = _origin()
    if (driver := driver_cuda_version()) and driver[0] == 12:
        extras = tuple(",".join(map(_for_cuda_12, each.split(","))) for each in extras)
    wanted = (f"vitforge[{extra}] @ {origin}" if origin else f".[{extra}]" for extra in extras)
    lines = " or ".join(f"`pip install {shlex.quote(each)}`" for each in wanted)
    return f"Run {lines}." if origin else f"In vitforge's source folder, run {lines}."


def _for_cuda_12(extra: str) -> str:
    return f"{extra}-cu12" if extra in _CUDA_EXTRAS else extra


@cache
def _origin() -> str | None:
    """Where pip installed vitforge from (PEP 610), or None for a source folder."""
    beside = metadata.distributions(name="vitforge", path=[str(Path(__file__).parents[1])])
    record = json.loads(next((each.read_text("direct_url.json") for each in beside), None) or "{}")
    if repository := record.get("vcs_info"):
        url = record["url"].replace("file:///", "file://localhost/")  # pip 23 needs a host there
        return f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return record["url"] if "archive_info" in record else None


@cache
def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
