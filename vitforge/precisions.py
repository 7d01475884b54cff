"""The precisions that a graph or an engine can have, and how each is checked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    """The limits that an engine must stay within to pass parity, as fractions.

    `images` is the fewest distinct images that can give a pass. Two logits whose relative gap is
    under `rounding` count as tied. `top1_drop` also limits the drop in mAP and in mIoU.
    `spread_error` limits a regression's error, as a share of how much its values vary.
    """

    logit_error: float
    disagreement: float
    top1_drop: float
    images: int
    rounding: float
    spread_error: float

    @property
    def tie_margin(self) -> float:
        """A decision or a pixel is tied if the reference settles it by less than this."""
        return self.logit_error / 10


@dataclass(frozen=True)
class Precision:
    name: str
    gate: Gate
    # The self-check always allows this much relative error against the stored probe outputs.
    tolerance_floor: float
    # Its graph is made by `calibrate` from the user's images, and not by `export`.
    is_calibrated: bool = False
    # `deploy` makes it when no precision is named.
    is_default: bool = True
    # Its graph is written for TensorRT, and can be judged without a GPU by running it on the CPU.
    is_simulated: bool = True

    @property
    def carry_over_tolerance(self) -> float:
        """How far a packed engine's probe outputs may move, and the engine keep its pass."""
        return self.gate.logit_error / 10


_FP32_GATE = Gate(1e-4, 0.001, 0.001, 32, rounding=2.0**-23, spread_error=0.001)
_FP16_GATE = Gate(0.01, 0.005, 0.002, 32, rounding=2.0**-10, spread_error=0.025)
_EIGHT_BIT_GATE = Gate(0.10, 0.02, 0.005, 200, rounding=0.0, spread_error=0.10)

FP32 = Precision("fp32", _FP32_GATE, 2e-4, is_simulated=False)
FP16 = Precision("fp16", _FP16_GATE, 0.03)
INT8 = Precision("int8", _EIGHT_BIT_GATE, 0.1, is_calibrated=True)
# FP8 runs only on Ada, Hopper and later GPUs, so it is made on request.
FP8 = Precision("fp8", _EIGHT_BIT_GATE, 0.1, is_calibrated=True, is_default=False)

PRECISIONS = {precision.name: precision for precision in (FP32, FP16, INT8, FP8)}

CALIBRATED = tuple(name for name, each in PRECISIONS.items() if each.is_calibrated)
SIMULATED = tuple(name for name, each in PRECISIONS.items() if each.is_simulated)
DEFAULT_PRECISIONS = tuple(name for name, each in PRECISIONS.items() if each.is_default)
DEFAULT_CALIBRATED = tuple(name for name in CALIBRATED if name in DEFAULT_PRECISIONS)
