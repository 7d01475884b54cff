"""The CPU kernels, in Numba. Each is written once, over the vector primitives of `simd`.

Every argument of a kernel is an integer: an address, a stride in bytes, a count or a flag. The
first two are the range of its work that one call does, which is how cores share it.
"""
