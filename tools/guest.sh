#!/bin/sh
# Runs the Python of a Debian 13 root, which is unpacked under the user's cache on first use.
#
#     tools/guest.sh arm64 ARGS...      PoCL and Keras on aarch64, under qemu
#     tools/guest.sh armhf ARGS...      PoCL on 32-bit ARM, under qemu; no Keras
#     tools/guest.sh rusticl ARGS...    Mesa's OpenCL compiler on llvmpipe, on this machine's processor
#
# Packages are only unpacked, so preparing a root emulates nothing and needs no privilege. No other program
# sees its OpenCL drivers. $PYTHON is any Python of the host's with pip.
set -eu

guest=$1
shift
tree=$(cd "$(dirname "$0")/.." && pwd)
root=${XDG_CACHE_HOME:-$HOME/.cache}/keras-gpubackend-guests/$guest
version=3.13 # Debian 13's Python.
site=$root/site
: "${PYTHON:=python3}"

unpack() { # ARCHITECTURE PACKAGES
    rm -rf "$root"
    mkdir -p "$root"
    mmdebstrap --quiet --variant=extract --mode=chrootless --architectures="$1" --include="python3,$2" \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie "$root" http://deb.debian.org/debian
    rm -rf "${root:?}/dev" "${root:?}/tmp" "${root:?}/var" # qemu would prefer these to the host's.
    ln -sfn usr/lib "$root/lib"
}

wheels() { # MACHINE PACKAGES...
    machine=$1
    shift
    "$PYTHON" -m pip install --quiet --target "$site" --python-version $version --only-binary=:all: \
        --no-compile --no-warn-conflicts --platform "manylinux_2_28_$machine" --platform "manylinux2014_$machine" "$@"
}

cross_compile_ml_dtypes() { # It has no wheel for armhf, and Debian 13 no package.
    "$PYTHON" -m pip download --quiet --no-deps --no-binary ml_dtypes --dest "$root/source" ml_dtypes==0.5.4
    (
        cd "$root/source"
        tar xf ./*.tar.gz --strip-components=1
        arm-linux-gnueabihf-g++ -std=c++17 -shared -fPIC -fvisibility=hidden -w -Wno-psabi -DEIGEN_MPL2_ONLY \
            -I. -Ithird_party/eigen -I"$root/usr/include/python$version" -idirafter "$root/usr/include" \
            -I"$(dirname "$(find "$root/usr" -name numpyconfig.h | head -n 1)")/.." \
            ml_dtypes/_src/dtypes.cc ml_dtypes/_src/numpy.cc -o ml_dtypes/_ml_dtypes_ext.so
        mv ml_dtypes "$site"
    )
    rm -r "$root/source"
}

prepare() {
    echo "Preparing the $guest root in $root" >&2
    case $guest in
    arm64)
        unpack arm64 pocl-opencl-icd
        wheels aarch64 'keras~=3.16.0' pyopencl pytest
        ;;
    armhf)
        unpack armhf pocl-opencl-icd,libpython3-dev,python3-numpy-dev,python3-pyopencl,python3-hypothesis
        wheels armv7l pytest
        cross_compile_ml_dtypes
        ;;
    rusticl)
        unpack "$(dpkg --print-architecture)" mesa-opencl-icd
        wheels "$(uname -m)" 'keras~=3.16.0' pyopencl pytest hypothesis
        ln -sfn usr/lib64 "$root/lib64"
        ;;
    esac
    touch "$root/ready"
}

emulate() { # PROCESSOR TRIPLET ARGS...
    processor=$1 libraries=$root/usr/lib/$2
    # PoCL links each kernel with `ld`. An emulated program can start only the host's, so hand it a cross linker.
    mkdir -p "$root/linker"
    printf '#!/bin/sh\nexec %s-ld --sysroot="%s" -L"%s" -L"%s" "$@"\n' \
        "$2" "$root" "$libraries" "$root/usr/lib/gcc/$2/14" >"$root/linker/ld"
    chmod +x "$root/linker/ld"
    export COMPILER_PATH="$root/linker"
    shift 2
    # Unconfigured packages have no `alternatives` links, so BLAS and LAPACK are named by their folders.
    exec "qemu-$processor-static" -L "$root" -E LD_LIBRARY_PATH="$libraries:$libraries/blas:$libraries/lapack" \
        "$root/usr/bin/python$version" "$@"
}

[ -e "$root/ready" ] || prepare
export PYTHONPATH="$tree:$site" OCL_ICD_VENDORS="$root/etc/OpenCL/vendors" XDG_CACHE_HOME="$root/cache"
export KERAS_BACKEND=gpubackend KERAS_ALLOW_UNOFFICIAL_BACKEND=1 PYTHONNOUSERSITE=1
unset OPENBLAS_CORETYPE

case $guest in
arm64) QEMU_CPU=cortex-a53 emulate aarch64 aarch64-linux-gnu "$@" ;;
armhf) QEMU_CPU=cortex-a15 emulate arm arm-linux-gnueabihf "$@" ;;
rusticl)
    # Mesa reads libclc by its absolute path, so this root has to be mounted as one.
    export RUSTICL_ENABLE=llvmpipe OCL_ICD_VENDORS=/etc/OpenCL/vendors/rusticl.icd
    exec bwrap --bind "$root" / --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /tmp \
        --bind "$root" "$root" --bind "$tree" "$tree" --chdir "$PWD" "/usr/bin/python$version" "$@"
    ;;
*) echo "The guests are arm64, armhf and rusticl, not $guest." >&2 && exit 2 ;;
esac
