"""Builds kernels with Mesa's compilers for Mali, on a machine without one, and reads their listings.

Debian 13's arm64 Mesa runs under qemu on a stand-in for the kernel's driver, so nothing is ever run. The
first use unpacks 500 MB under $XDG_CACHE_HOME, without privilege; it needs apt with a Debian mirror, or
$DEBIAN_MIRROR. The listings are kept there too.

occupancy      The share of a core's threads that the kernel's registers leave room for.
loop           The innermost loop with the most multiply-adds, or the whole kernel if most are in no such
               loop. Both sides of a branch count.
multiply-adds  Lanes of float products, counted before instructions are chosen.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

GPUS = {"g610": "a867", "g52": "7212", "t860": "860"}  # PAN_GPU_ID
FULL_THREADS = {"g610": 2, "g52": 2, "t860": 4}  # Mesa's "threads" at full occupancy.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "mali-compile"
ROOT = CACHE / "root"
PACKAGES = ["mesa-opencl-icd", "mesa-drm-shim", "python3"]
SETTINGS = {
    "QEMU_CPU": "cortex-a53",  # Later processors' pointer authentication is slow to emulate.
    "RUSTICL_ENABLE": "panfrost",
    "RUSTICL_FEATURES": "fp16",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "BIFROST_MESA_DEBUG": "shaders,shaderdb",
    "MIDGARD_MESA_DEBUG": "shaders,shaderdb",
}

# For the root's Python. It reads pairs of source and options, and marks each build's start and end.
GUEST = r"""
import json, signal, sys
from ctypes import CDLL, byref, c_char_p, c_size_t, c_uint64, c_void_p, create_string_buffer
cl, platform, device, log = CDLL("libOpenCL.so.1"), c_void_p(), c_void_p(), create_string_buffer(2**20)
cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
missing = cl.clGetPlatformIDs(1, byref(platform), None)
if missing or cl.clGetDeviceIDs(platform, c_uint64(4), 1, byref(device), None):
    sys.exit("Mesa lists no GPU.")
context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
for source, options in json.load(sys.stdin):
    print("\n@@ begin", flush=True)
    signal.alarm(1800)
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(c_char_p(source.encode())), None, None))
    status = cl.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
    cl.clGetProgramBuildInfo(program, device, 0x1183, c_size_t(len(log)), log, None)
    CDLL(None).fflush(None)
    print("\n@@ end", status, log.value.decode(errors="replace"), flush=True)
"""


class Program(NamedTuple):
    source: str
    options: str


class Failure(Exception):
    """The tool cannot do its work, as opposed to a kernel that does not compile."""


@dataclass
class Loop:
    instructions: int = 0
    loads: int = 0
    multiply_adds: int = 0


@dataclass
class Kernel:
    name: str
    listing: str = ""  # A file of the source and all that Mesa printed, disassembly included.
    failure: str = ""
    instructions: int = 0
    registers: int = 0
    occupancy: float = 0
    spills: int = 0
    fills: int = 0
    loop: Loop = field(default_factory=Loop)


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise Failure(f"This needs `{command[0]}`, which is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise Failure(f"`{' '.join(map(str, command))}` failed:\n{error.stdout}{error.stderr}") from None


def debian_mirror() -> str:
    query = "apt-get", "indextargets", "--format", "$(REPO_URI)"
    mirrors = os.environ.get("DEBIAN_MIRROR", "").split() or output_of(*query, "Label: Debian").split()
    # Before the first `apt-get update`, only a source's address says what it is.
    mirrors = mirrors or [x for x in output_of(*query, "--no-release-info").split() if x.endswith("/debian/")]
    if not mirrors:
        raise Failure(
            "apt has no Debian mirror. Name one in DEBIAN_MIRROR, and have apt trust Debian's keys."
        )
    return mirrors[0]


def prepare() -> None:
    """Unpack Mesa for arm64, and a qemu for this machine, with an apt state of their own."""
    if ROOT.exists():
        return
    print(f"Unpacking Debian 13's Mesa in {ROOT}", file=sys.stderr)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        work, host = Path(directory), output_of("dpkg", "--print-architecture").strip()
        root = work / "root"
        for folder in ("lists/partial", "archives/partial", "empty", "root"):
            (work / folder).mkdir(parents=True)
        (work / "status").touch()
        (work / "sources.list").write_text(f"deb {debian_mirror()} trixie main\n")
        (work / "apt.conf").write_text(
            f'Dir {{ State "{work}"; State::status "{work}/status"; Cache "{work}"; }};\n'
            f'Dir::Etc {{ sourcelist "{work}/sources.list"; sourceparts "{work}/empty"; }};\n'
            "#clear APT::Update;\n#clear APT::Architectures;\n"  # The hooks tend the machine's own caches.
            f'APT {{ Architecture "arm64"; Architectures {{ "arm64"; "{host}"; }}; }};\n'
        )
        apt = "apt-get", "--config-file", work / "apt.conf", "--yes"
        output_of(*apt, "update", "--error-on=any")
        output_of(*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES)
        for package in work.glob("archives/*.deb"):
            output_of("dpkg-deb", "--extract", package, root)
        output_of(*apt, "download", f"qemu-user:{host}", cwd=work)  # It is linked statically.
        output_of("dpkg-deb", "--extract", next(work.glob("qemu-user*.deb")), work / "qemu")
        (work / "qemu/usr/bin/qemu-aarch64").rename(root / "qemu")
        (root / "lib").symlink_to("usr/lib")
        shutil.rmtree(root / "var", ignore_errors=True)  # qemu would prefer it to the host's.
        if not ROOT.exists():  # Another process may have been quicker.
            root.rename(ROOT)


def listing_path(gpu: str, program: Program) -> Path:
    return ROOT / "listings" / f"{gpu}-{hashlib.sha1(repr((program, SETTINGS)).encode()).hexdigest()}.txt.gz"


def listing_of(gpu: str, program: Program) -> str:
    path = listing_path(gpu, program)
    return gzip.decompress(path.read_bytes()).decode().partition("\n@@ begin\n")[2] if path.exists() else ""


def build(gpu: str, programs: Sequence[Program]) -> None:
    """Write the missing listings. One process builds them all, since Mesa takes seconds to start."""
    libraries = ROOT / "usr/lib/aarch64-linux-gnu"
    command = [ROOT / "qemu", "-L", ROOT, "-E", f"LD_LIBRARY_PATH={libraries}"]
    command += [
        "-E",
        f"LD_PRELOAD={libraries}/libpanfrost_noop_drm_shim.so",
        ROOT / "usr/bin/python3",
        "-Ic",
        GUEST,
    ]
    variables = SETTINGS | {
        "PAN_GPU_ID": GPUS[gpu],
        "OCL_ICD_VENDORS": f"{ROOT}/etc/OpenCL/vendors/rusticl.icd",
    }
    (ROOT / "listings").mkdir(exist_ok=True)
    pending = [program for program in programs if "\n@@ end " not in listing_of(gpu, program)]
    while pending:  # After a crash, go on with the next program.
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            done = subprocess.run(
                command, input=json.dumps(pending).encode(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                env=variables, cwd=work,
            )  # fmt: skip
            start, *listings = done.stdout.decode(errors="replace").split("\n@@ begin\n")
            if not listings:
                raise Failure(f"Mesa did not start (status {done.returncode}):\n{start}")
            for program, listing in zip(pending, listings):
                text = f"// {program.options}\n{program.source}\n@@ begin\n{listing}"
                Path(work, "listing").write_bytes(gzip.compress(text.encode(), 3))
                Path(work, "listing").rename(listing_path(gpu, program))
        pending = pending[len(listings) :]


def cost_of(code: str, nir: str) -> Loop:
    """Count in a stretch of machine code, and in the same stretch of Mesa's portable IR, NIR."""
    lines = re.findall(r"^(?:\t|   )(?![*+] NOP)\S.*", code, re.M)  # Bifrost prints its empty slots.
    loads = sum(bool(re.search(r"\b(LOAD\.|LD[._]|TEX)", line)) for line in lines)
    products = re.findall(r"^ *\d+(?:x(\d+))? +%\d+ = (?:ffma|fmul|fdot(\d)|[su]+dot_(4)x8)", nir, re.M)
    return Loop(len(lines), loads, sum(int("".join(lanes) or 1) for lanes in products))


def main_loop(shader: str) -> Loop:
    code = shader[[*re.finditer(r"^block0:? \{", shader, re.M)][-1].start() :]  # As of the last pass.
    blocks = re.findall(r"^(block\d+):? \{\n(.*?)^\}(?: ->((?: +block\d+)*))?", code, re.M | re.S)
    texts, place = [text for _, text, _ in blocks], {name: i for i, (name, _, _) in enumerate(blocks)}
    ends = {place[x]: i for i, (_, _, targets) in enumerate(blocks) for x in targets.split() if place[x] <= i}
    spans = [(i, end) for i, end in sorted(ends.items()) if not any(i < other <= end for other in ends)]
    bodies = re.findall(r"^( +)loop \{\n((?:(?! +loop \{)[^\n]*\n)*?)\1\}", shader, re.M)
    if len(spans) != len(bodies):
        raise Failure(f"A listing has {len(bodies)} innermost loops in NIR and {len(spans)} in machine code.")
    loops = [cost_of("".join(texts[i : end + 1]), nir) for (i, end), (_, nir) in zip(spans, bodies)]
    whole = cost_of("".join(texts), shader)
    if whole.multiply_adds > 2 * sum(loop.multiply_adds for loop in loops):
        return whole
    return max(loops, key=lambda loop: (loop.multiply_adds, loop.instructions), default=whole)


def kernels_in(gpu: str, listing: str) -> dict[str, Kernel]:
    """Most kernels are compiled twice. The later version, for launches without an offset, counts."""
    kernels = {}
    for name, shader in re.findall(r"^decl_function __wrapped_(\w+)(.*?spills:fills)", listing, re.M | re.S):
        kernel = kernels[name] = Kernel(name)
        statistics = shader.rpartition("SHADER-DB")[2]
        counts = {
            key: int(count) for count, key in re.findall(r" (\d+) (inst|registers|threads)", statistics)
        }
        kernel.instructions, kernel.occupancy = counts["inst"], counts["threads"] / FULL_THREADS[gpu]
        kernel.spills, kernel.fills = map(int, statistics.split()[-2].split(":"))
        kernel.registers = counts.get(
            "registers", len(set(re.findall(r"\br\d+", shader)))
        )  # Midgard states them.
        if complaint := re.search(
            r"(ERROR: |Gave up|Unhandled ).*", shader
        ):  # The build still reports success.
            kernel.failure = complaint[0]
        else:
            kernel.loop = main_loop(shader)
    return kernels


def compile_for(gpu: str, sources: Sequence[str]) -> list[Kernel]:
    """Return the figures of the one kernel in each source."""
    prepare()
    programs = [Program(source, "-w") for source in sources]
    build(gpu, list(dict.fromkeys(programs)))
    results = []
    for program in programs:
        listing = listing_of(gpu, program)
        _, ended, verdict = listing.partition("\n@@ end ")
        status, _, log = verdict.partition(" ")
        kernel = next(iter(kernels_in(gpu, listing).values()), None)
        if not kernel or status != "0":
            name = re.findall(r"__kernel .*void (\w+)", program.source)[-1]
            kernel = Kernel(
                name, failure=log.strip() or f"status {status}" if ended else "It crashed or hung."
            )
        kernel.listing = str(listing_path(gpu, program))
        results.append(kernel)
    return results
