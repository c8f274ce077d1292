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

from faltung.cli import main

torch = pytest.importorskip("torch")
if not importlib.util.find_spec("triton"):
    pytest.skip("Triton is not installed", allow_module_level=True)

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NUMERIC = ["cuda/check_convolution.py", "cuda/check_windows.py", "cuda/check_launches.py", "ops/test_conv.py"]


def run_pytest(*arguments, device="cpu"):
    paths = os.pathsep.join(filter(None, [str(HERE), str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "FALTUNG_TEST_DEVICE": device, "TRITON_INTERPRET": "0"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("file", [*NUMERIC, "cuda/check_benchmark.py", "cuda/check_command.py"])
def test_in_the_interpreter(file):
    run_pytest("-p", "relay", f"tests/{file}")


def test_the_commands_for_a_gpu_need_only_numpy_pytorch_triton_and_pytest():
    run_pytest("-p", "bare", "--collect-only", "-m", "gpu", "tests/cuda")
    files = [f"tests/{file}" for file in (*NUMERIC, "cuda/check_command.py")]
    run_pytest("-p", "bare", "-p", "relay", "--collect-only", *files)
    run_pytest("-p", "bare", "-p", "relay", "tests/cuda/check_benchmark.py", *files[:1], "-k", "bench or fill")


def test_rehearsal_of_the_copies_to_a_gpu():
    chosen = "test_scattered_operands_and_results and direct or residual or empty"
    run_pytest("-p", "relay", "tests/cuda/check_convolution.py", "-k", chosen, device="cpu:0")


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


@pytest.mark.gpu
@pytest.mark.parametrize("file", NUMERIC)
def test_on_the_gpu(file):
    run_pytest("-p", "relay", f"tests/{file}", device="cuda")


@pytest.mark.gpu
def test_streams_graphs_and_threads_on_the_gpu():
    assert main(["check", "graph_replay", "no_waiting", "threads", "dlpack", "overlap", "model"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("file", ["check_convolution.py", "check_windows.py", "check_command.py"])
def test_more_cases_in_the_interpreter(file):
    run_pytest("-p", "relay", "-m", "slow", f"tests/cuda/{file}")
