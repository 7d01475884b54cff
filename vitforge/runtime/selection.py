"""Which of a bundle's engines can run here, and which one is the default."""

from dataclasses import replace

from vitforge.bundle import Artifact, Bundle, Target, Timing
from vitforge.engines.engine import Engine, engine_name
from vitforge.engines.request import Request, survey
from vitforge.engines.runner import Runner
from vitforge.errors import UnavailableError, WrongResultError
from vitforge.runtime.carry_over import as_packed, condition, needs_carrying_over
from vitforge.verify.benchmark import WITH_COPIES
from vitforge.verify.self_check import LOAD_BATCHES, build_batches, read_probes

# The timing that chooses the default, by what the bundle is optimised for.
CHOSEN_BY = {"throughput": "at its best batch size", "latency": "at batch 1"}


def runnable_engines(bundle: Bundle, request: Request) -> list[Engine]:
    """The engines that fit `request` and this machine, usually fastest first."""
    return [engine for engine in _installed(bundle, request) if _fits(engine)]


def require_engines(bundle: Bundle, request: Request) -> list[Engine]:
    installed = _installed(bundle, request)
    if engines := [engine for engine in installed if _fits(engine)]:
        return engines
    if installed:
        raise _stale(bundle, installed[0])
    found = list(survey(request.backends(), request.gpu_index).values())
    reasons = dict.fromkeys(str(here) for here in found if not isinstance(here, Target))
    remedy = f"Build one with {bundle.command('build')}."
    if bundle.manifest.is_packed:
        remedy = _packed_remedy(bundle, request)
    elif not any(isinstance(here, Target) for here in found):
        remedy = " ".join([*reasons, f"Then build it with {bundle.command('build')}."])
    wanted = f"{request} engine".strip()
    raise UnavailableError(f"{bundle.place} has no {wanted} that can run here. {remedy}")


def choose(bundle: Bundle, request: Request) -> tuple[Engine, str]:
    """The engine to run, and why. One that failed on this kind of device is never chosen.

    If an upgrade or another GPU has made the default stale, that is an error, since going on would
    silently give the user a slower engine. Any other stale engine is passed over.
    """
    installed = _installed(bundle, request)
    engines = [engine for engine in installed if _fits(engine)] or require_engines(bundle, request)
    if bundle.manifest.is_packed and (choice := _best_packed(bundle, installed)):
        return choice
    choice = _best(bundle, engines, request)
    as_they_were = [_as_it_was(bundle, engine) for engine in installed]
    if former := _best(bundle, as_they_were, request):
        default = installed[as_they_were.index(former[0])]
        if default != former[0] and (choice is None or choice[0].name != default.name):
            raise _stale(bundle, default)
    if choice is None:
        verdicts = (bundle.manifest.verdict(engine.artifact, engine.here) for engine in engines)
        states = (f"{e.name}: {v or 'not checked'}" for e, v in zip(engines, verdicts, strict=True))
        raise UnavailableError(
            f"No engine of {bundle.place} is fit to run here ({'; '.join(states)}). See why with "
            f"{bundle.command('info')}. Judge them afresh with "
            f"{bundle.command('parity', '--images', 'DIR', '--forget-failures')}."
        )
    return choice


def open_engine(bundle: Bundle, engine: Engine) -> Runner:
    """Open `engine`, and check it on the probes unless it is known to work on this device."""
    runner = engine.open(bundle)
    if bundle.manifest.has_passed_self_check(engine.artifact, engine.here):
        return runner
    on_gpu = engine.here.device == "cuda"
    sizes = build_batches(bundle.model.max_batch, "cuda") if on_gpu else LOAD_BATCHES
    try:
        if fault := read_probes(bundle, engine.precision).find_fault(runner, sizes):
            raise fault.error or WrongResultError(
                f"The {engine.name} engine is wrong under {engine.here}: {fault.reason}. "
                f"Rebuild it with {bundle.command('build')}."
            )
    except BaseException:
        runner.close()
        raise
    return runner


def deciding_timings(bundle: Bundle, engine: Artifact, here: Target) -> list[Timing]:
    """The timings that may choose the default: those with copies, and for latency at batch 1."""
    any_batch = bundle.manifest.optimise_for == "throughput"
    timings = bundle.manifest.timings_of(engine, here)
    return [t for t in timings if t.scope == WITH_COPIES and (any_batch or t.batch == 1)]


def _peak_speed(bundle: Bundle, engine: Engine, batches: set[int]) -> float | None:
    """Its best images/s on this kind of device, among `batches` if there are any."""
    speeds = _speeds(bundle, engine)
    return max((speeds[b] for b in speeds if not batches or b in batches), default=None)


def _speeds(bundle: Bundle, engine: Engine) -> dict[int, float]:
    timings = deciding_timings(bundle, engine.artifact, engine.here)
    return {timing.batch: timing.images_per_second for timing in timings}


def _fastest(bundle: Bundle, passed: list[Engine]) -> tuple[Engine, str]:
    if len(passed) == 1:
        return passed[0], "the only engine that passed parity on this kind of device"
    if not all(_speeds(bundle, engine) for engine in passed):
        return passed[0], "it passed parity and is usually the fastest; `vitforge bench` would tell"

    def speed(engine: Engine) -> float:
        # Compare only at batch sizes that were timed for every candidate on the same device.
        rivals = [other for other in passed if other.here.device == engine.here.device]
        shared = set.intersection(*(set(_speeds(bundle, rival)) for rival in rivals))
        return _peak_speed(bundle, engine, shared) or 0.0

    goal = bundle.manifest.optimise_for
    return max(passed, key=speed), (
        "the fastest engine that passed parity on this kind of device, "
        f"{CHOSEN_BY[goal]} (optimised for {goal})"
    )


def _best_packed(bundle: Bundle, installed: list[Engine]) -> tuple[Engine, str] | None:
    """Engines are ranked as they were where they passed. None if all have failed here."""
    usable = [e for e in installed if bundle.manifest.verdict(e.artifact, e.here) != "fail"]
    if not usable:
        return None
    passed = [as_packed(bundle, e) if needs_carrying_over(bundle, e) else e for e in usable]
    best, reason = _fastest(bundle, passed)
    engine = usable[passed.index(best)]
    if not _fits(engine):
        raise _stale(bundle, engine)
    if needs_carrying_over(bundle, engine):
        return engine, condition(bundle, engine)
    if len(bundle.manifest.engines) == 1:
        return engine, "it is the packed engine, and passed parity on this kind of device"
    return engine, reason


def _packed_remedy(bundle: Bundle, request: Request) -> str:
    held = ", ".join(map(engine_name, bundle.manifest.engines))
    kinds = {(e.target.backend, e.target.device) for e in bundle.manifest.engines if e.target}
    backends = [each for each in request.backends() if (each.name, each.device) in kinds]
    found = survey(backends, request.gpu_index).values()
    reasons = dict.fromkeys(str(here) for here in found if not isinstance(here, Target))
    other = "For another engine, pack the full bundle again."
    return " ".join([f"It was packed with only {held}.", *reasons, other])


def _installed(bundle: Bundle, request: Request) -> list[Engine]:
    """The engines whose backend can run here.

    One that was built for another GPU or version is among them, unless one for this is there too.
    """
    held = {
        backend: [
            artifact
            for artifact in bundle.manifest.engines
            if artifact.target
            and (artifact.target.backend, artifact.target.device) == (backend.name, backend.device)
            and request.precision in (None, artifact.precision)
        ]
        for backend in request.backends()
    }
    engines = []
    for backend, here in survey([b for b in held if held[b]], request.gpu_index).items():
        if not isinstance(here, Target):
            continue
        for precision in backend.precisions:
            alike = [
                Engine(a, here, request.gpu_index)
                for a in held[backend]
                if a.precision == precision
            ]
            engines += list(filter(_fits, alike)) or alike
    return engines


def _fits(engine: Engine) -> bool:
    return engine.artifact.target is not None and engine.artifact.target.admits(engine.here)


def _best(bundle: Bundle, engines: list[Engine], request: Request) -> tuple[Engine, str] | None:
    verdicts = [bundle.manifest.verdict(engine.artifact, engine.here) for engine in engines]
    passed = [e for e, verdict in zip(engines, verdicts, strict=True) if verdict == "pass"]
    unproven = [e for e, v in zip(engines, verdicts, strict=True) if v not in ("pass", "fail")]
    if passed:
        return _fastest(bundle, passed)
    if request.precision and unproven:
        return unproven[0], "it was asked for; it has not passed parity on this kind of device"
    if fp32 := [engine for engine in unproven if engine.precision == "fp32"]:
        return fp32[0], "no engine has passed parity on this kind of device, so FP32 runs"
    return None


def _as_it_was(bundle: Bundle, engine: Engine) -> Engine:
    """A stale engine with the target that it had before. Any other is returned as it is."""
    manifest, here = bundle.manifest, engine.here
    if _fits(engine) and manifest.report(engine.artifact, here):
        return engine
    # A verdict on other hardware counts only for an engine that was built for that hardware.
    device = Target(here.backend, here.device, here.hardware if _fits(engine) else None)
    by_hash = {a.sha256: a for a in manifest.engines if a.precision == engine.precision}
    earlier = [
        replace(engine, artifact=by_hash[report.engine], here=report.target)
        for report in manifest.verdicts
        if report.engine in by_hash and not report.simulated and device.admits(report.target)
    ]
    for former in reversed(earlier):
        if manifest.verdict(former.artifact, former.here) == "pass":
            return former
    return engine if _fits(engine) else replace(engine, here=engine.artifact.target or here)


def _stale(bundle: Bundle, engine: Engine) -> UnavailableError:
    former, here = _as_it_was(bundle, engine), engine.here
    if bundle.manifest.verdict(former.artifact, former.here) != "pass":
        return UnavailableError(
            f"{engine.artifact.file} was built for {engine.artifact.target}, but this is {here}. "
            f"Rebuild it with {bundle.command('build', '--backend', here.backend)}."
        )
    is_upgrade = former.here.hardware == here.hardware
    was, now = (former.here.version, here.version) if is_upgrade else (former.here, here)
    return UnavailableError(
        f"The {engine.name} engine passed parity under {was}, but {now} is here now. Check it "
        f"again with {bundle.command('deploy', '--eval', 'DIR')}, or ask for another engine."
    )
