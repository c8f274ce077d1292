import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_picture_example_writes_a_png(tmp_path):
    pytest.importorskip("matplotlib")
    run("filter_picture.py", tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ratio", ["0.04", pytest.param("4", marks=pytest.mark.slow)])
def test_the_zarr_example_matches_the_in_memory_result(ratio):
    pytest.importorskip("zarr")
    pytest.importorskip("distributed")
    assert "matches" in run("zarr_volume.py", "--ratio", ratio)
