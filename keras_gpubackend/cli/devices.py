"""List the devices present, and mark the one that would be used."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from keras_gpubackend.runtime import limits, selection, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list, with each device's profile")


def run(arguments: argparse.Namespace) -> int:
    rows = describe()
    print(json.dumps(rows, indent=2) if arguments.json else "\n".join(map(line, rows)))
    if len(rows) == 1:
        print(*(selection.discover(api)[1] for api in selection.APIS), sep="\n", file=sys.stderr)
    elif not any(row["default"] for row in rows):
        print(f"GPUBACKEND_DEVICE is {settings.device()!r}, which matches none of these.", file=sys.stderr)
    return 0


def describe() -> list[dict[str, Any]]:
    """Return a row for each device, and a last one for the reference. No device is opened."""
    imitated = settings.profile() and limits.known_device(settings.profile())
    chosen = selection.candidates(settings.device())[:1]
    rows = []
    for found in selection.list_devices():
        driver = found.driver
        profile = limits.imitate(driver.profile, imitated) if imitated else driver.profile
        rows.append(
            {
                "id": found.label,
                **dataclasses.asdict(profile),
                "type": "gpu" if driver.is_gpu else "cpu",
                "driver": driver.version,
                "doubts": driver.doubts,
                "default": chosen == [found],
            }
        )
    reference = {"id": selection.REFERENCE, "name": "NumPy on the host", "api": "numpy", "type": "cpu"}
    return [*rows, {**reference, "default": chosen == [None]}]


def line(row: dict[str, Any]) -> str:
    text = f"{'*' if row['default'] else ' '} {row['id']:<10} {row.get('known_as') or row['name']}"
    if row["id"] != selection.REFERENCE:
        memory = row["memory_bytes"] / 2**20
        text += f" ({row['family']} kernels, {row['compute_units']} compute units, {memory:,.0f} MiB)"
    return text
