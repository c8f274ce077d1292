import pytest

from support import processes

pytest.importorskip("torch")

ASK = """
import faltung
from faltung.ops.calls import backend_for
try:
    backend_for("cuda:0").algorithms_for(None, "cuda:0")
except faltung.UnsupportedError as error:
    print(error)
"""


def test_a_missing_triton_is_named_with_the_remedy():
    assert "the extra `cuda`" in processes.run("sys.modules['triton'] = None" + ASK)


def test_an_old_triton_is_refused():
    old = "import types; sys.modules['triton'] = types.SimpleNamespace(__version__='3.2.0')"
    assert "3.6 or newer, but 3.2.0" in processes.run(old + ASK)


def test_an_old_gpu_is_refused():
    old = "import types, torch; torch.cuda.get_device_properties = lambda _: "
    old += "types.SimpleNamespace(major=7, minor=5, name='T4')"
    assert "is a T4" in processes.run(old + ASK)
