"""The package as a user gets it: installed outside the checkout, with no other backend beside it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

TREE = Path(__file__).resolve().parents[2]
PACKAGES = ("keras_gpubackend", "opencl_kernels", "cuda_kernels")
ALLOW = "KERAS_ALLOW_UNOFFICIAL_BACKEND"
PRINT_ALLOWED = f"import os; print(os.environ.get('{ALLOW}'))"
PRINT_SUM = "import keras; print(keras.backend.backend(), float(keras.ops.sum(keras.ops.ones(3))))"
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


@pytest.fixture
def shell(tmp_path):
    """Run a command outside the checkout, as a user who has set only the given variables."""
    ours = ("KERAS_", "GPUBACKEND_", "PYTHONPATH")
    base = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    base["KERAS_HOME"] = str(tmp_path)
    return lambda *command, **variables: run(*command, cwd=tmp_path, env=base | variables)


def ignoring(root, *patterns):
    """Also leave out the build folder, but not the package `runtime/build`."""
    ignore = shutil.ignore_patterns(*patterns)
    return lambda folder, names: ignore(folder, names) | ({"build"} if Path(folder) == root else set())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, because building writes into it."""
    copy = tmp_path_factory.mktemp("source") / "keras-gpubackend"
    shutil.copytree(TREE, copy, ignore=ignoring(TREE, ".*", "gpu-bundle*", "*.egg-info", "__pycache__"))
    return copy


def new_environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def site_packages(python):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(python.parent.parent)}))


def lend_requirements(distribution, folder):
    """Link what a distribution declares, and no more, from this environment: an install with no network."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (folder / name).exists():
                    (folder / name).symlink_to(needed.locate_file(name))
            lend_requirements(needed, folder)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    python = new_environment(tmp_path_factory.mktemp("environment"))
    pip("--python", python, "install", *OFFLINE, "--no-compile", wheel)
    [installed] = metadata.distributions(path=[str(site_packages(python))])
    lend_requirements(installed, site_packages(python))
    return python


def assert_trains_alone(shell, python, device):
    peers = "import importlib.util as u; print([n for n in ('jax', 'torch', 'tensorflow') if u.find_spec(n)])"
    assert shell(python, "-c", peers) == "[]"
    crashes = TREE / "tests" / "cases" / "crashes.py"
    output = shell(python, crashes, "mnist_on_a_board", KERAS_BACKEND="gpubackend", GPUBACKEND_DEVICE=device)
    assert output.endswith("1 passed, 0 failed")


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(source, python):
    site = site_packages(python)
    [installed] = metadata.distributions(name="keras-gpubackend", path=[str(site)])
    files = {str(file) for file in installed.files if not file.parts[0].endswith(".dist-info")}
    ours = {path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*.*")}
    assert files == {*map(str, ours), "keras_gpubackend.pth"}


@pytest.mark.parametrize("name", ["opencl:0", "reference"])
def test_the_wheel_trains_with_no_other_backend_installed(shell, python, name):
    assert_trains_alone(shell, python, name)


@pytest.mark.parametrize(("backend", "allowed"), [("gpubackend", "1"), ("jax", "None"), ("", "None")])
def test_python_starts_with_the_plugin_allowed_only_if_the_shell_chose_it(shell, python, backend, allowed):
    assert shell(python, "-c", PRINT_ALLOWED, KERAS_BACKEND=backend) == allowed


def test_importing_the_package_loads_neither_keras_nor_a_driver(shell, python):
    code = "import sys, keras_gpubackend as k; k.stats(); print({'keras', 'pyopencl'} & set(sys.modules))"
    assert shell(python, "-c", code, KERAS_BACKEND="gpubackend") == "set()"


@pytest.mark.parametrize(
    ("keras_json", "backend"),
    [(None, ""), ('{"backend": "jax"}', ""), ('{"backend": "gpubackend"}', "jax"), ("{", ""), ("[]", "")],
)
def test_importing_the_package_allows_nothing_when_it_is_not_chosen(
    shell, python, tmp_path, keras_json, backend
):
    if keras_json:
        (tmp_path / "keras.json").write_text(keras_json)
    assert shell(python, "-c", f"import keras_gpubackend; {PRINT_ALLOWED}", KERAS_BACKEND=backend) == "None"


CHOOSE = "import os; os.environ['KERAS_BACKEND'] = 'gpubackend'"


@pytest.mark.parametrize(
    "start", [f"{CHOOSE}; import keras_gpubackend", f"import keras_gpubackend; {CHOOSE}"]
)
def test_os_environ_chooses_the_backend_before_or_after_the_import(shell, python, start):
    assert shell(python, "-c", f"{start}; {PRINT_SUM}") == "gpubackend 3.0"


@pytest.mark.parametrize(
    ("mode", "stored"), [("explicit_x64", "off"), ("off", "explicit_x64"), ("", "explicit_x64")]
)
def test_an_x64_mode_can_be_chosen_in_the_shell_or_in_keras_json(shell, python, tmp_path, mode, stored):
    (tmp_path / "keras.json").write_text(json.dumps({"x64_mode": stored}))
    imports = "os, keras" if mode else "os, keras_gpubackend, keras"
    code = f"import {imports}; print(keras.config.x64_mode(), os.environ['KERAS_X64_MODE'] == {mode!r})"
    output = shell(python, "-c", code, KERAS_BACKEND="gpubackend", KERAS_X64_MODE=mode)
    assert output == f"{mode or stored} True"


def test_keras_json_chooses_the_backend(shell, python, tmp_path):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "gpubackend"}))
    assert shell(python, "-c", f"from keras_gpubackend import jit; {PRINT_SUM}") == "gpubackend 3.0"


def test_set_backend_chooses_the_backend_again_and_again(shell):
    code = f"""
import keras_gpubackend, keras
{PRINT_ALLOWED}
for _ in range(2):
    keras.config.set_backend("gpubackend")
    import keras
    print(float(keras_gpubackend.jit(lambda x: keras.ops.sum(x @ x))(keras.ops.ones((2, 2)))))
    print(keras_gpubackend.stats()["launches"] > 0)
"""
    output = shell(
        sys.executable, "-c", code, KERAS_BACKEND="jax", GPUBACKEND_STRICT="1", PYTHONPATH=str(TREE)
    )
    assert output.split() == ["None", "8.0", "True", "8.0", "True"]


def test_an_editable_install_allows_the_plugin_too(shell, source, tmp_path):
    build = "from setuptools import build_meta; import sys; build_meta.build_editable(sys.argv[1])"
    run(sys.executable, "-c", build, tmp_path, cwd=source)
    python = new_environment(tmp_path / "environment")
    pip("--python", python, "install", *OFFLINE, *tmp_path.glob("*.whl"))
    code = f"{PRINT_ALLOWED}; import keras_gpubackend; print(keras_gpubackend.__path__[0])"
    output = shell(python, "-c", code, KERAS_BACKEND="gpubackend")
    assert output.splitlines() == ["1", str(source / "keras_gpubackend")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["wheel", "git", "sdist"])
def test_pip_installs_all_that_training_needs(shell, source, wheel, tmp_path, route):
    target = wheel
    if route == "git":
        git = (
            "git",
            "-C",
            shutil.copytree(source, tmp_path / "repository", ignore=ignoring(source)),
        )
        run(*git, "init")
        run(*git, "add", ".")
        run(*git, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test")
        target = f"git+file://{tmp_path}/repository"
    if route == "sdist":
        build = "from setuptools import build_meta; import sys; build_meta.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", build, tmp_path, cwd=source)
        [target] = tmp_path.glob("*.tar.gz")
    python = new_environment(tmp_path / "environment")
    pip("--python", python, "install", "--no-compile", target)
    for name in ("opencl:0", "reference"):
        assert_trains_alone(shell, python, name)
