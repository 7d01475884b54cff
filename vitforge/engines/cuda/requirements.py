"""Whether the NVIDIA driver can run the CUDA libraries that are installed."""

import re
from contextlib import suppress
from importlib import metadata

from vitforge import host
from vitforge.errors import GpuSetupError

# The first Linux driver of each major version, from NVIDIA's CUDA compatibility guide.
FIRST_DRIVER = {12: 525, 13: 580}


def require_driver_for(package: str, *extras: str) -> None:
    """Raise GpuSetupError if `package` was built for a later CUDA than the driver has.

    A driver runs every release of its own major version and of earlier ones. `extras` are those
    of vitforge that install the package.
    """
    driver = host.driver_cuda_version()
    if driver is None or (needed := cuda_major_of(package)) is None or needed <= driver[0]:
        return
    release = f"{FIRST_DRIVER[needed]} or later" if needed in FIRST_DRIVER else f"for CUDA {needed}"
    remedy = f"Install NVIDIA driver {release}."
    if driver[0] == 12:
        remedy += f" Or keep this one, and use a new environment. {host.install_extra(*extras)}"
    raise GpuSetupError(
        f"The installed {package} is built for CUDA {needed}, but this NVIDIA driver runs at most "
        f"CUDA {driver[0]}.{driver[1]}. {remedy}"
    )


def cuda_major_of(package: str) -> int | None:
    """The CUDA that a wheel was built for, or None if it was not installed from such a wheel.

    NVIDIA's wheels have it in their names, as in nvidia-cudnn-cu13, and each GPU package requires
    some of those. Reading that takes far less time than importing the package.
    """
    requirements: list[str] = []
    for name in (package, *(f"{package}-cu{major}" for major in FIRST_DRIVER)):
        with suppress(metadata.PackageNotFoundError):
            requirements += metadata.requires(name) or []
    found = (re.match(r"[\w.-]+?[-_]cu(\d\d)(?!\d)", requirement) for requirement in requirements)
    return min((int(match[1]) for match in found if match), default=None)
