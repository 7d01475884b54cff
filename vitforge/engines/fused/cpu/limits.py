"""The shapes that the CPU kernels take. They are the same on every CPU, so engines are portable."""

from vitforge.engines.fused.program import PooledBlock, Program, Windowed
from vitforge.errors import UnsupportedError

# The widest vector, and the widest register, in floats.
WIDTH_MULTIPLE, HEAD_MULTIPLE = 32, 16


def require_supported(program: Program) -> None:
    widths, head_sizes = [], []
    for step, shape in program.steps_with_shapes():
        widths.append(shape.width)
        if isinstance(step, Windowed | PooledBlock):
            widths.append(step.fc1.bias.size)
            head_sizes.append(shape.width // step.heads)
        if isinstance(step, PooledBlock) and step.reduce:
            widths.append(step.reduce.shape_after(shape).width)
    for what, sizes, multiple in (
        ("widths", widths, WIDTH_MULTIPLE),
        ("head sizes", head_sizes, HEAD_MULTIPLE),
    ):
        if odd := [size for size in sizes if size % multiple]:
            raise UnsupportedError(
                f"The fused CPU kernels take {what} that are multiples of {multiple}, and this "
                f"model has one of {odd[0]}. Use another backend."
            )
