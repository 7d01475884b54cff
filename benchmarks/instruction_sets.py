"""Run a benchmark with the fused kernels and OpenVINO held to an older instruction set.

python -m benchmarks.instruction_sets avx2 benchmarks.cpu --only 'OpenVINO|fused' ...
"""

import os
import subprocess
import sys

_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma"}

# OpenVINO's CPU plugin runs on oneDNN, and reads its variable.
LIMITED_TO = {
    "avx-vnni": _AVX2
    | {"NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma,+avxvnni", "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"},
    "avx2": _AVX2 | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
}

if __name__ == "__main__":
    name, *module = sys.argv[1:]
    sys.exit(subprocess.call([sys.executable, "-m", *module], env=os.environ | LIMITED_TO[name]))
