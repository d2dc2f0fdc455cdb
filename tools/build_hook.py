"""Adds to every kind of install the .pth file that makes `KERAS_BACKEND=gpubackend` enough in the shell."""

from pathlib import Path

from setuptools.command.build_py import build_py

# Python runs this line as it starts. It imports nothing new, so other programs pay nothing for it, unless
# this backend and an x64 mode are both chosen. Keras then needs our import hook to accept the mode.
PTH_LINE = (
    'import os; os.environ.get("KERAS_BACKEND") == "gpubackend" '
    'and os.environ.setdefault("KERAS_ALLOW_UNOFFICIAL_BACKEND", "1") '
    'and os.environ.get("KERAS_X64_MODE") and __import__("keras_gpubackend")\n'
)


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable install throws the build folder away, and points install_lib at its wheel.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(folder, "keras_gpubackend.pth").write_text(PTH_LINE)

    def get_source_files(self) -> list[str]:
        return [*super().get_source_files(), "tools/build_hook.py"]  # A source distribution needs this file.
