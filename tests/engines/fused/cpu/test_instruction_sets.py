"""The kernels' tests again, compiled for each other x86 instruction set that this CPU can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.fused.cpu.test_models import digest_of_logits
from vitforge.engines.fused.cpu.isa import INSTRUCTION_SETS, cpu_features, instruction_set

HERE = Path(__file__).parent
FEATURES = {"avx-vnni": "+avx2,+f16c,+fma,+avxvnni", "avx2": "+avx2,+f16c,+fma"}


@pytest.mark.parametrize("name", FEATURES)
def test_kernels_and_models(name):
    (wanted,) = (each for each in INSTRUCTION_SETS if each.name == name)
    if wanted == instruction_set():
        pytest.skip("the other tests run this one")
    if not wanted.features <= cpu_features():
        pytest.skip("this CPU cannot run it")
    limited = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": FEATURES[name]}
    environment = os.environ | limited | {"EXPECTED_INSTRUCTION_SET": name}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        HERE / "test_kernels.py",
        HERE / "test_models.py",
    ]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr

    # A packed engine keeps its pass on another CPU because its logits are the same to the bit.
    script = f"from {digest_of_logits.__module__} import *; print(digest_of_logits())"
    said = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=HERE.parents[3], text=True
    )
    assert said.strip() == digest_of_logits()
