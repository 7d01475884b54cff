"""vitforge's errors. Each message says what went wrong, why, and what to do about it."""


class VitforgeError(Exception):
    """Base of every error that vitforge raises on purpose."""


class InputError(VitforgeError, ValueError):
    """A model, image, label file or option cannot be used."""


class ImageError(InputError):
    """One image cannot be read or decoded."""


class ReadError(ImageError):
    """An image could not be fetched from its storage. The image itself may be fine."""


class TooLargeError(ImageError):
    """An image is past the limit on bytes or pixels."""


class BundleError(VitforgeError):
    """A bundle is missing, damaged, unwritable or of a newer format."""


class UnavailableError(VitforgeError):
    """A package, device or engine that the job needs is absent or stale."""


class UnsupportedError(UnavailableError):
    """A backend is installed, but cannot take this model or this CPU."""


class GpuSetupError(UnavailableError):
    """A GPU and a backend for it are there, but the driver or a system tool does not suit."""


class EngineError(VitforgeError):
    """A backend failed to build, load or run an engine."""


class DeviceLostError(EngineError):
    """An open engine has failed its self-check, and runs no more."""


class WrongResultError(VitforgeError):
    """A graph or engine computes something other than the model it was made from."""
