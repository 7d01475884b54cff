"""`benchmarks.cpu`, with every contender held to AVX2. It takes the same options.

python -m benchmarks.avx2 --images DIR --model swin_tiny --only 'OpenVINO|fused'
"""

import os

if __name__ == "__main__":
    # Each library looks at the CPU as it is imported, and Numba must also compile the mask.
    os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+f16c,+fma")
    from benchmarks.cpuid_mask import hide_all_past_avx2

    handler = hide_all_past_avx2()
    from benchmarks import cpu

    cpu.main()
