"""The package as a whole: its public names, its imports, its wheel, and the examples in its manual."""

import doctest
import importlib
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv

import pytest

import faltung
from support import processes
from support.processes import ROOT

_WINDOW = "stride=1, padding=0, dilation=1"
_TRANSPOSED = "stride=1, padding=0, output_padding=0, dilation=1, groups=1"
_FORWARD = f"{_WINDOW}, groups=1, padding_mode='zeros'"
_FUSION = "activation=None, residual=None"
_COMMON = "layout=None, weight_layout=None, dtype=None, algorithm='auto', tf32=False, out=None"
_SCALES = "x_scale, x_zero_point, weight_scale, weight_zero_point=0, out_scale, out_zero_point"
_POOL = "stride=None, padding=0, dilation=1, ceil_mode=False"
_PLACE = "layout=None, out=None"

SIGNATURES = {
    "conv": f"x, weight, bias=None, *, {_FORWARD}, {_FUSION}, {_COMMON}",
    "conv_grad_input": f"grad_output, weight, input_shape, *, {_FORWARD}, {_COMMON}",
    "conv_grad_weight": f"grad_output, x, weight_shape, *, {_FORWARD}, {_COMMON}",
    "conv_transpose": f"x, weight, bias=None, *, {_TRANSPOSED}, {_FUSION}, {_COMMON}",
    "conv_transpose_grad_input": f"grad_output, weight, input_shape, *, {_TRANSPOSED}, {_COMMON}",
    "conv_transpose_grad_weight": f"grad_output, x, weight_shape, *, {_TRANSPOSED}, {_COMMON}",
    "conv_quantized": f"x, weight, bias=None, *, {_SCALES}, {_FORWARD}, activation=None, {_COMMON}",
    "QuantizedConv": f"weight, bias=None, *, {_SCALES}, **options",
    "Conv": "weight, bias=None, **options",
    "ConvTranspose": "weight, bias=None, **options",
    "explain": "x, weight, bias=None, *, transposed=False, residual=None, **options",
    "max_pool": f"x, kernel, *, {_POOL}, return_indices=False, {_PLACE}",
    "max_pool_grad": f"grad_output, x, kernel, *, {_POOL}, {_PLACE}",
    "avg_pool": f"x, kernel, *, {_POOL}, count_include_pad=True, {_PLACE}",
    "avg_pool_grad": f"grad_output, input_shape, kernel, *, {_POOL}, count_include_pad=True, {_PLACE}",
    "upsample_nearest": f"x, size=None, *, scale=None, {_PLACE}",
    "upsample_nearest_grad": f"grad_output, input_shape, *, {_PLACE}",
    "adaptive_max_pool": f"x, size, *, return_indices=False, {_PLACE}",
    "adaptive_max_pool_grad": f"grad_output, x, *, {_PLACE}",
    "adaptive_avg_pool": f"x, size, *, {_PLACE}",
    "adaptive_avg_pool_grad": f"grad_output, input_shape, *, {_PLACE}",
    "upsample_linear": f"x, size=None, *, scale=None, align_corners=False, {_PLACE}",
    "upsample_linear_grad": f"grad_output, input_shape, *, scale=None, align_corners=False, {_PLACE}",
    "im2col": f"x, kernel, *, {_WINDOW}, {_PLACE}",
    "col2im": f"columns, output_size, kernel, *, {_WINDOW}, {_PLACE}",
    "unpickle": "format, kind, state",
    "patch": "*packages",
    "unpatch": "*packages",
    "algorithms": "",
    "cache_info": "",
    "release_workspace": "",
    "get_num_threads": "",
    "set_num_threads": "n",
}
TYPES = {"Explanation", "Stream", "FaltungError", "ShapeError", "DTypeError", "OutOfRangeError", "UnsupportedError"}

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("src/**/*.py"))
    if ">>> " in path.read_text()
]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.S | re.M)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_public_names_are_these():
    assert set(faltung.__all__) == SIGNATURES.keys() | TYPES | {"ndimage", "signal"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_function_keeps_its_signature_and_has_a_docstring(name):
    function = getattr(faltung, name)
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"
    assert function.__doc__


def test_importing_loads_no_back_end_and_a_call_no_optional_package():
    processes.run("""
        import faltung
        optional = {"torch", "triton", "scipy", "dask", "matplotlib"}
        assert not (optional | {"llvmlite", "faltung.cpu", "faltung.cuda"}) & sys.modules.keys()
        convolve()
        assert not optional & sys.modules.keys()
    """)


def test_a_call_works_while_pytorch_is_half_imported():
    processes.run("""
        import types
        import faltung
        sys.modules["torch"] = types.ModuleType("torch")
        assert faltung.conv([[[1, 2, 3]]], [[[1, 1]]], out=np.empty((1, 1, 2), int)).tolist() == [[[3, 5]]]
        assert faltung.ndimage.maximum_filter(np.array([1, 5, 2, 0]), 3).tolist() == [5, 5, 5, 2]
    """)


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples_hold(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(python_blocks(page))
    (tmp_path / "example.py").write_text(code)
    if code.startswith("import torch"):  # A new process would spend most of its time importing PyTorch.
        monkeypatch.chdir(tmp_path)
        runpy.run_path("example.py", run_name="__main__")
    else:
        processes.run("import runpy; runpy.run_path('example.py', run_name='__main__')", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_manuals_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


FIRST_EXAMPLES = {
    "": "\n".join(python_blocks(ROOT / "README.md")),
    "onnx": python_blocks(ROOT / "docs/onnx.md")[0],
    "torch": python_blocks(ROOT / "docs/pytorch.md")[0],
    "dask": "\n".join(python_blocks(ROOT / "docs/filters.md")),
    "plot": "from faltung.cli import main; assert not main('bench sobel-bank --rounds 1 --plot chart.png'.split())",
    "cuda": "import faltung.cuda.kernels, triton",
}
INSTALLS = [
    pytest.param(source, extra, marks=[pytest.mark.slow] * (source == "git" or bool(extra)))
    for source in ("wheel", "git")
    for extra in FIRST_EXAMPLES
]


@pytest.mark.parametrize("source,extra", INSTALLS)
def test_each_extra_runs_its_first_example_after_a_clean_install_without_a_compiler(source, extra, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, **variables):
        subprocess.run(command, cwd=tmp_path, env=environment | variables, check=True, timeout=600)

    venv.create(tmp_path / "clean", symlinks=True)
    programs, pip = tmp_path / "clean" / "bin", (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    address = f"git+file://localhost{ROOT}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (address,) = (wheel.as_uri() for wheel in tmp_path.glob("faltung-*-py3-none-any.whl"))
    packages = [f"faltung[{extra}] @ {address}", *["torch==2.13.0"] * (extra in ("torch", "cuda"))]
    run(*pip, "--python", programs / "python", "install", "--no-compile", "--only-binary", "numpy,llvmlite", *packages)
    assert not shutil.which("cc", path=programs)
    assert list(tmp_path.glob("clean/lib/*/site-packages/faltung/py.typed"))
    bare = {"PATH": str(programs), "FALTUNG_CACHE_DIR": str(tmp_path / "cache")}
    run(programs / "python", "-c", FIRST_EXAMPLES[extra], **bare)
    run(programs / "faltung", "--version", **bare)
    shutil.rmtree(tmp_path / "clean")
