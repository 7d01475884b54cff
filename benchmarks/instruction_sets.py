"""The environment variables that hold a process to an older instruction set than its CPU's."""

_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma"}

LIMITED_TO = {
    "avx-vnni": _AVX2 | {"NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma,+avxvnni"},
    # oneDNN is what OpenVINO's CPU plugin runs on, and it reads this variable.
    "avx2": _AVX2 | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
}
