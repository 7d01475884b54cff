"""The models that the GPU kernels take. Finding that out needs neither torch nor a GPU."""

from vitforge.bundle import ModelSpec
from vitforge.engines.fused import program
from vitforge.errors import UnsupportedError

MAX_STEM_WIDTH, MAX_POOLED_WIDTH, MAX_POOLED_HEAD = 256, 512, 128
# Matched exactly: a subclass computes something else.
STEPS = (
    program.Convolution,
    program.Merge,
    program.WindowBlock,
    program.PooledBlock,
    program.Norm,
    program.Head,
)


def require_supported_model(model: ModelSpec) -> None:
    if model.head_inputs is not None:
        raise _refusal("run no custom head")
    if (model.input, model.output) != ("uint8", "logits"):
        raise _refusal("take uint8 and give logits")


def require_supported(source: program.Program) -> None:
    if (width := source.stem.layer.bias.size) > MAX_STEM_WIDTH:
        raise _refusal(f"take a first stage at most {MAX_STEM_WIDTH} wide, not {width}")
    for step, (_, _, width) in source.steps_with_shapes():
        if type(step) not in STEPS:
            raise _refusal(f"have no {type(step).__name__} step, which this model needs")
        if not isinstance(step, program.PooledBlock):
            continue
        if width > MAX_POOLED_WIDTH or width // step.heads > MAX_POOLED_HEAD:
            raise _refusal(
                f"take pooled attention to a width of {MAX_POOLED_WIDTH} and a head size of "
                f"{MAX_POOLED_HEAD}, not {width} with {step.heads} heads"
            )


def _refusal(limit: str) -> UnsupportedError:
    return UnsupportedError(f"The fused GPU kernels {limit}. Use another backend.")
