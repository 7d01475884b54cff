"""Build an engine with the TensorRT API: `tensorrt` 10 and 11, or `tensorrt_rtx`.

Networks are strongly typed, so the graph alone sets the precision.
"""

from typing import Any

from vitforge.bundle import Artifact, Bundle, ModelSpec, Target
from vitforge.engines.backend import BuiltEngine
from vitforge.engines.tensorrt.library import is_rtx, logger_for
from vitforge.errors import EngineError
from vitforge.names import INPUT


def batch_profile(model: ModelSpec) -> list[tuple[int, ...]]:
    """The smallest, tuned-for and largest input shapes. Engines are tuned for throughput."""
    return [model.input_shape(batch) for batch in (1, model.max_batch, model.max_batch)]


def read_safe_graph(bundle: Bundle, graph: Artifact) -> bytes:
    """Refuses a graph whose plan would overflow, which nothing but a run on a GPU would show."""
    from vitforge import graphs  # imports onnx, which running an engine does not need

    data = bundle.read(graph)
    if graphs.can_overflow(graphs.parse(data).graph):
        raise EngineError(
            f"{graph.file} is from an older release, and its 8-bit products can overflow in "
            f"TensorRT. Remake it with {bundle.command('build')}."
        )
    return data


def build_plan(
    trt: Any, graph: bytes, model: ModelSpec, timing_cache: bytes = b"", for_turing: bool = False
) -> BuiltEngine:
    """`tensorrt` times kernels on the current GPU; `tensorrt_rtx` needs no GPU or cache.

    `tensorrt_rtx` builds for Ampere and later GPUs or, with `for_turing`, for Turing alone.
    """
    logger = logger_for(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        logger.take_errors()  # discarded: the parser lists the same errors more clearly
        errors = "\n".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise EngineError(f"{trt.__name__} {trt.__version__} rejects the graph:\n{errors}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if for_turing:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT, *batch_profile(model))
    config.add_optimization_profile(profile)
    cache = None if is_rtx(trt) else config.create_timing_cache(timing_cache)
    if cache is not None and not config.set_timing_cache(cache, ignore_mismatch=False):
        cache = config.create_timing_cache(b"")  # it was recorded on a different device
        config.set_timing_cache(cache, ignore_mismatch=False)

    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise EngineError(
            f"{trt.__name__} {trt.__version__} could not build the engine:\n{logger.take_errors()}"
        )
    return BuiltEngine(
        bytes(engine), "plan", tuning=None if cache is None else bytes(cache.serialize())
    )


def stored_timing_cache(bundle: Bundle, target: Target | None) -> bytes:
    """The kernel timings of an earlier build for `target`, or nothing."""
    cache = bundle.manifest.find("tuning", None, target)
    return bundle.read(cache) if cache and bundle.is_intact(cache) else b""
