"""The faults that users see."""


class DeviceError(RuntimeError):
    """A device could not do what was asked."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A buffer does not fit. The device stays usable."""


class BuildError(DeviceError):
    """The device's compiler rejected a program."""


class DeviceLostError(DeviceError):
    """This process can no longer use the device."""


class DeviceWarning(UserWarning):
    """A device is used with less trust than usual, or not at all."""


class ProfileChanged(Exception):
    """A cooperative kernel was refused and the device has lowered its profile: compile again."""


def in_bytes(count: int) -> str:
    return f"{count} bytes" + (f" ({count / 2**20:,.1f} MiB)" if count >= 2**20 else "")
