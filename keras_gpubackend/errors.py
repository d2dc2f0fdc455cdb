"""The errors and warnings that users see."""


class DeviceError(RuntimeError):
    """A device could not do what was asked."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A buffer does not fit. The device stays usable."""


class TensorTooLarge(OutOfMemoryError):
    """One tensor of `nbytes` exceeds the device's largest buffer, or the range of a 32-bit index."""

    def __init__(self, message: str, nbytes: int = 0) -> None:
        super().__init__(message)
        self.nbytes = nbytes


class BuildError(DeviceError):
    """The device's compiler rejected a program."""


class DeviceLostError(DeviceError):
    """This process can no longer use the device."""


class DeviceWarning(UserWarning):
    """A device has a problem that we work around, at some cost in speed, or it cannot be used at all."""


class ProfileChanged(Exception):
    """The driver refused a work-group size, so the device's profile now has lower limits. Compile again."""


def in_bytes(count: int) -> str:
    return f"{count} bytes" + (f" ({count / 2**20:,.1f} MiB)" if count >= 2**20 else "")
