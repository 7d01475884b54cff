"""Make this process see an x86 CPU with nothing newer than AVX2. It needs Linux's `cpuid_fault`.

ONEDNN_MAX_CPU_ISA does not hold all of OpenVINO: its matrix products come from MLAS, which asks the
CPU for itself and takes AVX-512. So CPUID is made to fault, and a handler answers it.
"""

import ctypes
import signal

from llvmlite import binding, ir
from numba import carray, cfunc, types
from numba.extending import intrinsic

_ARCH_PRCTL, _ARCH_SET_CPUID, _SA_SIGINFO = 158, 0x1012, 4
# Where ucontext_t keeps these registers, in 8-byte words.
_RBX, _RDX, _RAX, _RCX, _RIP = 16, 17, 18, 19, 21
# The bits of leaf 7 for AVX-512 and AMX, and of its second page for AVX-VNNI, BF16 and AVX10.
_EBX, _ECX, _EDX, _PAGE_1_EAX, _PAGE_1_EDX = 0xDC230000, 0x5842, 0x3C0010C, 0x30, 0x80430
_syscall = types.ExternalFunction("syscall", types.int64(types.int64, types.int64, types.int64))
_abort = types.ExternalFunction("abort", types.void())


@intrinsic
def _cpuid(typing: object, leaf: object, page: object) -> object:
    def generate(context, builder, signature, arguments):
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.LiteralStructType([word] * 4), [word] * 2)
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        found = builder.asm(kind, "cpuid", constraints, arguments, side_effect=True)
        values = [builder.extract_value(found, n) for n in range(4)]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(types.uint32, 4)(types.uint32, types.uint32), generate


@intrinsic
def _opcode(typing: object, address: object) -> object:
    def generate(context, builder, signature, arguments):
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(16).as_pointer()), align=1)

    return types.uint16(types.int64), generate


def _answer(number: int, info: object, context: object) -> None:
    registers = carray(context, _RIP + 1)
    if _opcode(registers[_RIP]) != 0xA20F:  # a real segmentation fault
        _abort()
    leaf, page = types.uint32(registers[_RAX]), types.uint32(registers[_RCX])
    _syscall(_ARCH_PRCTL, _ARCH_SET_CPUID, 1)
    registers[_RAX], registers[_RBX], registers[_RCX], registers[_RDX] = _cpuid(leaf, page)
    _syscall(_ARCH_PRCTL, _ARCH_SET_CPUID, 0)
    if leaf == 7 and page == 0:
        registers[_RBX] &= ~_EBX
        registers[_RCX] &= ~_ECX
        registers[_RDX] &= ~_EDX
    elif leaf == 7 and page == 1:
        registers[_RAX] &= ~_PAGE_1_EAX
        registers[_RDX] &= ~_PAGE_1_EDX
    registers[_RIP] += 2


def hide_all_past_avx2() -> object:
    """For this thread and those that it starts. Keep what it returns, which is the handler."""
    binding.initialize_native_asmparser()
    handler = cfunc(types.void(types.int32, types.voidptr, types.CPointer(types.int64)))(_answer)
    libc, action = ctypes.CDLL(None), (ctypes.c_uint64 * 19)()  # a struct sigaction
    action[0], action[17] = handler.address, _SA_SIGINFO
    if libc.sigaction(signal.SIGSEGV, action, None) or libc.syscall(
        _ARCH_PRCTL, _ARCH_SET_CPUID, 0
    ):
        raise SystemExit("This machine cannot make CPUID fault, so it cannot be held to AVX2.")
    return handler
