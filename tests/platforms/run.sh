#!/usr/bin/env bash
# Runs the library on other systems and processors, in emulators. It needs Debian on x86-64, and micromamba.
#
#     tests/platforms/run.sh [windows] [aarch64] [avx512] [loops] [torch]
set -euo pipefail
cd "$(dirname "$0")/../.."

work=${FALTUNG_PLATFORMS_DIR:-$PWD/build/platforms}
python=${PYTHON:-$PWD/.venv/bin/python}
packages=(numpy "llvmlite>=0.50,<0.51" "ml-dtypes!=0.7.0" platformdirs onnx onnxruntime pytest scipy)
mkdir -p "$work"
export PYTHONPATH=$PWD/src:$PWD/tests

from_debian() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

from_conda_forge() {
    [ -d "$work/$1" ] || micromamba create --quiet --yes --prefix "$work/$1" --channel conda-forge "${@:2}"
}

wheels() {
    "$python" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.12 --target "$@"
}

windows() {
    from_debian wine wine64
    from_conda_forge win --platform win-64 python=3.12
    local site=$work/win/Lib/site-packages
    if [ ! -d "$site/torch" ]; then
        wheels "$site" --platform win_amd64 "${packages[@]}" colorama filelock fsspec jinja2 networkx setuptools sympy typing-extensions
        wheels "$site" --platform win_amd64 --no-deps torch==2.13.0
    fi
    # Wine lacks what this optional module and the affinity of OpenMP call, and the complex functions that NumPy does.
    rm -f "$work/win/DLLs/_wmi.pyd"
    export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n,b KMP_AFFINITY=disabled
    wine winecfg -v win10 </dev/null
    PYTHONPATH="Z:$PWD/src;Z:$PWD/tests" wine "$work/win/python.exe" tests/platforms/exercise.py --torch </dev/null 2>&1 | cat
}

aarch64() {
    from_debian qemu-user libc6-arm64-cross
    from_conda_forge arm --platform linux-aarch64 python=3.12
    local site=$work/arm/lib/python3.12/site-packages
    [ -d "$site/llvmlite" ] || wheels "$site" --platform={manylinux2014,manylinux_2_27,manylinux_2_28}_aarch64 "${packages[@]}"
    for core in neoverse-n1 cortex-a72; do
        qemu-aarch64 -cpu $core -L /usr/aarch64-linux-gnu "$work/arm/bin/python3.12" tests/platforms/exercise.py
    done
}

avx512() {
    [ -d "$work/bochs" ] || "$python" -m pip install --quiet --target "$work/bochs" bochscpu-python==0.4.0
    cc -shared -fPIC -o "$work/c23.so" tests/platforms/c23.c
    LD_PRELOAD=$work/c23.so PYTHONPATH=$PYTHONPATH:$work/bochs "$python" tests/platforms/exercise.py --emulate avx512vnni
}

loops() {
    from_conda_forge llvm "llvm-tools>=20"
    "$python" tests/platforms/loops.py "$work/llvm/bin/llvm-mca"
}

torch() {
    from_conda_forge torch pytorch-cpu pip
    "$work/torch/bin/python" -m pip install --quiet "${packages[@]}" hypothesis onnxscript
    "$work/torch/bin/python" -c "import torch; print('PyTorch', torch.__version__)"
    "$work/torch/bin/python" -m pytest -q tests/torch tests/stored
}

failed=()
for platform in ${@:-windows aarch64 avx512 loops torch}; do
    echo "== $platform"
    set +e
    (set -e; "$platform")
    [ $? = 0 ] || failed+=("$platform")
    set -e
done
echo "failed: ${failed[*]:-none}"
[ ${#failed[@]} = 0 ]
