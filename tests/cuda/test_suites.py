"""Starts the checks beside this file, each in a process of its own.

Triton either interprets or compiles, and decides when it is imported. To run one file by hand:

    PYTHONPATH=tests/cuda pytest -p relay tests/cuda/check_convolution.py
    PYTHONPATH=tests/cuda pytest tests/cuda/check_machine_code.py
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
if not importlib.util.find_spec("triton"):
    pytest.skip("Triton is not installed", allow_module_level=True)

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NUMERIC = ["cuda/check_convolution.py", "cuda/check_windows.py", "cuda/check_launches.py", "ops/test_conv.py"]


def run_pytest(*arguments):
    paths = os.pathsep.join(filter(None, [str(HERE), str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("file", NUMERIC)
def test_in_the_interpreter(file):
    run_pytest("-p", "relay", f"tests/{file}")


def test_the_commands_for_a_gpu_with_only_numpy_pytorch_triton_and_pytest():
    # The first forks, which hangs once the second has started OpenMP's threads.
    files = [f"tests/cuda/{file}" for file in ("check_command.py", "check_benchmark.py")]
    run_pytest("-p", "bare", "-p", "relay", *files)


@pytest.mark.skipif(
    not shutil.which("cc") or torch.cuda.is_available(), reason="needs a C compiler, and no real driver"
)
def test_rehearsal_of_the_launcher_and_the_streams():
    run_pytest("tests/cuda/check_driver.py")


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
def test_machine_code(target):
    run_pytest("tests/cuda/check_machine_code.py", "-k", target)


@pytest.mark.slow
def test_machine_code_of_every_benchmark_layer():
    run_pytest("tests/cuda/check_machine_code.py", "-m", "slow")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["check_convolution.py", "check_windows.py", "check_command.py"])
def test_more_cases_in_the_interpreter(file):
    run_pytest("-p", "relay", "-m", "slow", f"tests/cuda/{file}")
