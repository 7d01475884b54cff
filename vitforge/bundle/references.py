"""What a verdict was judged against: the values of `ParityReport.reference`, and their meanings."""

WEIGHTS, FP32_GRAPH = "PyTorch", "fp32.onnx"
LIVE_MODULE = "the live PyTorch module"
MODULE_AND_TRANSFORM = "your module and transform"
SAVED_OUTPUTS = "your saved outputs"

_MEANINGS = {
    WEIGHTS: "only the weights (in PyTorch, on vitforge's preprocessing)",
    FP32_GRAPH: "only the weights (as fp32.onnx, on vitforge's preprocessing)",
    LIVE_MODULE: "your module (on vitforge's preprocessing)",
    MODULE_AND_TRANSFORM: "your module and your transform, from file to answer",
    SAVED_OUTPUTS: "your saved outputs, from file to answer (by way of the FP32 model)",
}


def judged_against(reference: str) -> str:
    """Plain words to follow "Judged against"."""
    return _MEANINGS.get(reference, reference)
