"""A rehearsal of what the interpreter leaves out: Triton's own launcher over a stub of the driver, and two streams."""

import contextlib
import ctypes
import re
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from machine_code import GPUS
from stand_ins import stream_log  # noqa: F401
from triton.backends.nvidia import driver

import faltung
import faltung.cuda
from faltung.bench.case import MODES
from faltung.bench.conv_cases import OurCall
from faltung.bench.layer import Layer
from faltung.core import arrays, borrowing
from faltung.core.spec import ConvSpec
from faltung.cuda import program, streams
from faltung.cuda.language import lower
from faltung.ops import calls
from faltung.torch.operands import with_precision

STREAM = 77


class Config(ctypes.Structure):
    """The start of a `CUlaunchConfig`."""

    _fields_ = (("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    """Whatever Triton calls and the stub does not define succeeds without doing anything."""
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("stub_driver.c").read_text()
    theirs = "".join(Path(driver.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    for name in set(re.findall(r"\bcu[A-Z]\w+", theirs)) - set(re.findall(r"\bcu[A-Z]\w+", source)):
        source += f"int {name}() {{ return 0; }} int {name}_v2() {{ return 0; }}\n"
    library = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    loaded = ctypes.CDLL(str(library))
    triton.knobs.nvidia.libcuda_path = str(folder)
    active = driver.CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda device: STREAM
    active.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(active)
    return loaded


def run_time_arguments(value):
    if isinstance(value, tuple):
        return [number for entry in value for number in run_time_arguments(entry)]
    return [value] if type(value) is int else []


@pytest.fixture
def launches(stub, monkeypatch):
    """Checks what reaches the driver in each launch, and notes whether a kept launcher sent it."""
    kept, original = [], program.Launch.__call__

    def checked(launch, arrays):
        addresses = [buffer.pointer(arrays).data_ptr() for buffer in launch.buffers if buffer]
        numbers, seen, known = run_time_arguments(launch.lowered), [], len(launch._launchers)
        kinds = [ctypes.c_uint64] * len(addresses) + [ctypes.c_int32] * len(numbers)

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.POINTER(ctypes.c_void_p))
        def on_launch(config, parameters):
            values = [kind.from_address(parameters[index]).value for index, kind in enumerate(kinds)]
            seen.append((config[0].sizes[:4], config[0].stream, values))

        ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        original(launch, arrays)
        assert seen == [([launch.programs, 1, 1, 32 * launch.options["num_warps"]], STREAM, addresses + numbers)]
        kept.append(len(launch._launchers) == known)

    monkeypatch.setattr(program.Launch, "__call__", checked)
    monkeypatch.setattr(faltung.cuda, "gpu_named", lambda device: GPUS["sm_90"])
    monkeypatch.setattr(calls, "backend_for", lambda device: faltung.cuda)
    return kept


CALLS = {
    "product": lambda x: faltung.conv(x, torch.ones(16, 3, 16).half().mT, 0.5, padding=1, algorithm="direct"),
    "sizes of one": lambda x: faltung.conv_grad_weight(x[:1, :1, :1], x[:1, :1, :1], (1, 1, 1), algorithm="generic"),
    "a result left out": lambda x: faltung.max_pool(x, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_kept_launcher_sends_the_same_as_the_first_and_serves_one_alignment(launches, name):
    for shift, known in ((0, False), (8, True), (1, False), (3, True)):
        launches.clear()
        CALLS[name](torch.ones(2000).half()[shift:][: 2 * 40 * 16].view(2, 40, 16).mT)
        assert launches == [known]


@pytest.mark.parametrize("failing", [None, "first", "second"])
def test_overlapped_work_forks_from_the_current_stream_and_always_joins_it(stream_log, failing):  # noqa: F811
    def work(name, result):
        stream_log.append(f"{name} on {torch.cuda.current_stream().name}")
        if name == failing:
            raise MemoryError
        return torch.tensor(result)

    with pytest.raises(MemoryError) if failing else contextlib.nullcontext():
        assert streams.overlap(lambda: work("first", 1), lambda: work("second", 2), "gpu") == (1, 2)
    rest = [] if failing == "second" else ["kept for main", "first on main"]
    assert stream_log == ["side waits for main", "second on side", *rest, "main waits for side"]
    assert streams.shared_copies.get() is None


def resnet_50(batch):
    yield Layer((batch, 3, 224, 224), 64, 7, stride=2, padding=3)
    channels, size = 64, 56
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        yield Layer((batch, channels, size, size), 4 * width, 1, stride=first_stride)
        for stride in (first_stride, *[1] * (blocks - 1)):
            yield Layer((batch, channels, size, size), width, 1)
            yield Layer((batch, width, size, size), width, 3, stride=stride, padding=1)
            channels, size = 4 * width, size // stride
            yield Layer((batch, width, size, size), channels, 1)


def resnet_50_launches(batch, gpu, monkeypatch):
    """The code of each launch of its three passes, in PyTorch's default layout and type. No memory is touched."""
    codes = []

    def note(launch, arrays):
        types = [buffer and buffer.dtype for buffer in launch.buffers]
        codes.append(repr((launch.kernel.__name__, lower(launch.job, stand_ins=True), types, launch.options)))

    monkeypatch.setattr(program.Launch, "__call__", note)
    monkeypatch.setattr(faltung.cuda, "gpu_named", lambda device: gpu)
    monkeypatch.setattr(calls, "backend_for", lambda device: faltung.cuda)
    for layer in resnet_50(batch):
        operands = [torch.empty(shape) for shape in (layer.input, layer.weight, layer.output)]
        forward, *gradients = (OurCall(layer, mode, "auto", *operands, tf32=True)() for mode in MODES[1:])
        forward()
        streams.overlap(*gradients, "gpu")
    calls.forget()
    return codes


def test_a_training_step_of_resnet_50_takes_few_launches_and_kernels(stream_log, monkeypatch):  # noqa: F811
    codes = resnet_50_launches(64, GPUS["sm_90"], monkeypatch)
    assert len(codes) < 280
    assert len(set(codes)) < 50


@pytest.fixture
def current_device(monkeypatch):
    """A stack of the devices that have been made current."""
    stack = [0]

    @contextlib.contextmanager
    def on(index):
        stack.append(index)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: on(1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    return stack


def test_arrays_are_exchanged_while_their_device_is_the_current_one(current_device, monkeypatch):
    """Every tensor stands for one on device 1. PyTorch refuses to export such a one under another device."""
    seen, export = [], torch.Tensor.__dlpack__

    def checked_export(tensor, **options):
        seen.append(current_device[-1])
        return export(tensor)

    monkeypatch.setattr(torch.Tensor, "__dlpack__", checked_export)
    foreign = SimpleNamespace(
        __dlpack__=torch.ones(3).__dlpack__, __dlpack_device__=lambda: (1, 1), __array_namespace__=lambda: torch
    )
    assert arrays.like(foreign, borrowing.borrow(torch, foreign)).sum() == 3
    assert seen == [1, 1] and current_device == [0]


def test_a_foreign_out_is_handed_back_after_it_is_written(current_device, monkeypatch):
    memory, seen = torch.zeros(1, 1, 3), []
    namespace = SimpleNamespace(from_dlpack=lambda tensor: seen.append(tensor.tolist()))
    out = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 1), __array_namespace__=lambda: namespace)
    monkeypatch.setattr(arrays, "borrow", lambda *_: memory)
    assert faltung.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 2), out=out) is out
    assert seen == [[[[2, 2, 2]]]]


def test_foreign_memory_is_held_until_its_stream_has_passed(current_device, monkeypatch):
    event, memory = SimpleNamespace(query=lambda: False), np.ones(3)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda: event))
    alive = weakref.ref(memory)
    assert borrowing.borrow(torch, memory).sum() == 3
    del memory
    borrowing.give_back()
    assert alive() is not None
    event.query = lambda: True
    borrowing.give_back()
    assert alive() is None


@pytest.mark.parametrize("allowed", [True, False])
def test_the_torch_front_end_follows_the_setting_for_cudnn(allowed):
    with torch.backends.cudnn.flags(allow_tf32=allowed):
        assert with_precision(ConvSpec(), SimpleNamespace(is_cpu=False)).tf32 == allowed
        assert not with_precision(ConvSpec(), torch.ones(1)).tf32


def test_new_sizes_seldom_compile(launches, monkeypatch):
    codes, original = set(), program.Launch.compile
    monkeypatch.setattr(program.Launch, "compile", lambda *given: codes.add(code := original(*given)) or code)
    weights = torch.ones(32, 32, 3, 3).half().contiguous(memory_format=torch.channels_last)
    for algorithm, groups, most in (("depthwise", 32, 2), ("direct", 1, 5)):
        layer = faltung.Conv(weights[:, : 32 // groups], padding=1, groups=groups, algorithm=algorithm)
        for batch, height, width in np.random.default_rng(0).integers(2, (9, 70, 70), (200, 3)):
            layer(torch.empty(batch, height, width, 32).half().movedim(-1, 1))
        assert len(codes) <= most
        codes.clear()
