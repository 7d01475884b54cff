"""Which of a bundle's engines can run here, and which one is the default."""

from vitforge.bundle import Bundle, Target
from vitforge.engines.engine import Engine
from vitforge.engines.request import Request, survey
from vitforge.engines.runner import Runner
from vitforge.errors import UnavailableError, WrongResultError
from vitforge.verify.benchmark import WITH_COPIES
from vitforge.verify.self_check import LOAD_BATCHES, read_probes


def runnable_engines(bundle: Bundle, request: Request) -> list[Engine]:
    """The engines that fit `request` and this machine, usually fastest first.

    A backend that is ready here, but whose engines were all built for another GPU or version, is
    an error: skipping it would silently give the user a slower engine.
    """
    held = {
        backend: [
            artifact
            for precision in backend.precisions
            for artifact in bundle.manifest.engines
            if artifact.target
            and (artifact.target.backend, artifact.target.device) == (backend.name, backend.device)
            and artifact.precision == precision
            and request.precision in (None, precision)
        ]
        for backend in request.backends()
    }
    engines = []
    for backend, here in survey([b for b in held if held[b]], request.gpu_index).items():
        if isinstance(here, Target):
            fitting = [a for a in held[backend] if a.target and a.target.admits(here)]
            if not fitting:
                raise UnavailableError(
                    f"{held[backend][0].file} was built for {held[backend][0].target}, but this is "
                    f"{here}. Rebuild it with {bundle.command('build', '--backend', here.backend)}."
                )
            engines += [Engine(artifact, here, request.gpu_index) for artifact in fitting]
    return engines


def require_engines(bundle: Bundle, request: Request) -> list[Engine]:
    if engines := runnable_engines(bundle, request):
        return engines
    found = list(survey(request.backends(), request.gpu_index).values())
    reasons = dict.fromkeys(str(here) for here in found if not isinstance(here, Target))
    remedy = f"Build one with {bundle.command('build')}."
    if not any(isinstance(here, Target) for here in found):
        remedy = " ".join([*reasons, f"Then build it with {bundle.command('build')}."])
    wanted = f"{request} engine".strip()
    raise UnavailableError(f"{bundle.path} has no {wanted} that can run here. {remedy}")


def choose(bundle: Bundle, request: Request) -> tuple[Engine, str]:
    """The engine to run, and why. One that failed on this kind of device is never chosen."""
    engines = require_engines(bundle, request)
    verdicts = [bundle.manifest.verdict(engine.artifact, engine.here) for engine in engines]
    passed = [e for e, verdict in zip(engines, verdicts, strict=True) if verdict == "pass"]
    unproven = [e for e, v in zip(engines, verdicts, strict=True) if v not in ("pass", "fail")]
    recheck = bundle.command("deploy", "--eval", "DIR")

    if passed:
        choice = _fastest(bundle, passed)
    elif request.precision and unproven:
        choice = unproven[0], "it was asked for; it has not passed parity on this kind of device"
    elif fp32 := [engine for engine in unproven if engine.precision == "fp32"]:
        choice = fp32[0], "no engine has passed parity on this kind of device, so FP32 runs"
    else:
        states = (f"{e.name}: {v or 'not checked'}" for e, v in zip(engines, verdicts, strict=True))
        raise UnavailableError(
            f"No engine of {bundle.path} is fit to run here ({'; '.join(states)}). "
            f"See why with {bundle.command('info')}, and check again with {recheck}."
        )

    for engine in unproven:
        former = _version_passed_before(bundle, engine)
        if former and engines.index(engine) < engines.index(choice[0]):
            raise UnavailableError(
                f"The {engine.name} engine passed parity under {engine.here.backend} {former}, but "
                f"{engine.here.version} is installed. Check it again with {recheck}, or ask for "
                "an engine by its precision."
            )
    return choice


def open_engine(bundle: Bundle, engine: Engine) -> Runner:
    """Open `engine`, and check it on the probes unless it is known to work on this device."""
    runner = engine.open(bundle)
    if bundle.manifest.has_passed_self_check(engine.artifact, engine.here):
        return runner
    try:
        if fault := read_probes(bundle, engine.precision).find_fault(runner, LOAD_BATCHES):
            raise fault.error or WrongResultError(
                f"The {engine.name} engine is wrong under {engine.here}: {fault.reason}. "
                f"Rebuild it with {bundle.command('build')}."
            )
    except BaseException:
        runner.close()
        raise
    return runner


def peak_speed(bundle: Bundle, engine: Engine, batches: set[int] | None = None) -> float | None:
    """Its best images/s with copies on this kind of device, among `batches` if given."""
    speeds = _speeds(bundle, engine)
    return max((speeds[b] for b in speeds if not batches or b in batches), default=None)


def _speeds(bundle: Bundle, engine: Engine) -> dict[int, float]:
    timings = bundle.manifest.timings_of(engine.artifact, engine.here)
    return {t.batch: t.images_per_second for t in timings if t.scope == WITH_COPIES}


def _fastest(bundle: Bundle, passed: list[Engine]) -> tuple[Engine, str]:
    if len(passed) == 1:
        return passed[0], "the only engine that passed parity on this kind of device"
    if not all(_speeds(bundle, engine) for engine in passed):
        return passed[0], "it passed parity and is usually the fastest; `vitforge bench` would tell"

    def speed(engine: Engine) -> float:
        # Compare only at batch sizes that were timed for every candidate on the same device.
        rivals = [other for other in passed if other.here.device == engine.here.device]
        shared = set.intersection(*(set(_speeds(bundle, rival)) for rival in rivals))
        return peak_speed(bundle, engine, shared) or 0.0

    return max(passed, key=speed), "the fastest engine that passed parity on this kind of device"


def _version_passed_before(bundle: Bundle, engine: Engine) -> str | None:
    """If `engine` has no verdict under this backend version, an earlier one that it passed in."""
    if bundle.manifest.report(engine.artifact, engine.here):
        return None
    here = engine.here
    for report in bundle.manifest.verdicts:
        same_device = Target(here.backend, here.device, here.hardware).admits(report.target)
        same_kind = report.precision == engine.precision and not report.simulated
        if same_device and same_kind and report.verdict == "pass":
            return report.target.version
    return None
