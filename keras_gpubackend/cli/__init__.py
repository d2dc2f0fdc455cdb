"""`python -m keras_gpubackend COMMAND`.

A command is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`. Its docstring's
first line is its help. It imports Keras, if at all, inside `run`.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from keras_gpubackend import __version__
from keras_gpubackend.cli import check, devices, doctor, export, install_hub, plan, profile, tune
from keras_gpubackend.errors import DeviceError

COMMANDS = {
    "devices": devices,
    "doctor": doctor,
    "check": check,
    "plan": plan,
    "profile": profile,
    "tune": tune,
    "export": export,
    "install-hub": install_hub,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m keras_gpubackend")
    parser.add_argument("--version", action="version", version=f"keras-gpubackend {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # On Windows, redirected output is in a code page, which may lack a letter of a layer's name or a log.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return COMMANDS[arguments.command].run(arguments)
    except (ValueError, DeviceError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
