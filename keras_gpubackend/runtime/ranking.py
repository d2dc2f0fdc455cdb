"""Ranking the devices present, and recognizing one card that several drivers list."""

import re
from typing import Any, NamedTuple

from keras_gpubackend.runtime.driver import Driver

# These match "vendor name". A driver that is layered on another gives its own vendor, but the card's name.
MAKERS = (
    r"nvidia|geforce",
    r"\bamd\b|advanced micro|radeon",
    r"intel",
    r"apple",
    r"\barm\b|mali",
    r"qualcomm|adreno",
)


class Found(NamedTuple):
    label: str
    driver: Driver

    def __str__(self) -> str:
        return f"{self.label} ({self.driver.profile.title})"


def by_strength(devices: list[Found]) -> list[Found]:
    """Sort the best device first. A card's entries stay together, starting with its best driver."""

    def key(found: Found) -> Any:
        card = _best_entry(found, devices).driver
        return _strength(card), _preference(found.driver), _strength(found.driver)

    return sorted(devices, key=key, reverse=True)


def distinct(devices: list[Found]) -> list[Found]:
    """Return each card once, under its best driver, and the best card first."""
    return [found for found in by_strength(devices) if _best_entry(found, devices) is found]


def _strength(driver: Driver) -> tuple[float, ...]:
    """Compute units differ too much between makers and drivers, so they only break ties between rates."""
    profile = driver.profile
    is_card = profile.api == "cuda" or not profile.unified_memory
    kind = driver.is_gpu, profile.family == "desktop", is_card
    return *kind, profile.peak.flops, profile.compute_units, profile.memory_bytes


def _preference(driver: Driver) -> tuple[int, ...]:
    """CUDA comes before the maker's OpenCL, and that before any other. Equal values mean one platform."""
    return driver.profile.api == "cuda", not driver.is_third_party, -driver.platform_number


def _best_entry(found: Found, devices: list[Found]) -> Found:
    better = [
        other
        for other in devices
        if _preference(other.driver) > _preference(found.driver)
        and _may_be_one_card(other.driver, found.driver)
    ]
    return max(better, key=lambda x: (_preference(x.driver), _strength(x.driver)), default=found)


def _may_be_one_card(a: Driver, b: Driver) -> bool:
    """Two platforms' devices count as one card unless their makers or their PCI addresses differ."""
    if _maker(a) != _maker(b):
        return False
    # Not every driver gives the domain.
    return not (a.pci_address and b.pci_address) or a.pci_address[1:] == b.pci_address[1:]


def _maker(driver: Driver) -> str:
    if not driver.is_gpu:
        return "cpu"
    profile = driver.profile
    return next((x for x in MAKERS if re.search(x, f"{profile.vendor} {profile.name}", re.I)), profile.vendor)
