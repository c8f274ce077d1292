import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import faltung
import faltung.bench.peak
from faltung.bench import command, serving
from faltung.bench.case import MODES, OURS, Settings, Trial
from faltung.bench.conv_cases import CASES
from faltung.bench.layer import Layer
from faltung.cli import main
from support import definition, processes
from support.onnx_models import normal, parse

QUICK = ["bench", "--rounds", "1", "--slot", "0"]
OWN = [*QUICK, "--input", "2,4,9,10", "--out-channels", "6", "--kernel", "3,2", "--stride", "2", "--groups", "2"]
LAYER = "bench --input 1,4,9 --out-channels 4 --kernel 3"
FEEDS = ("x.npy", "empty.onnx", "m.onnx", "unnamed.npz", "objects.npz", "other.zip", "missing.npz", ".")
MISTYPED = [
    *(f"{command} m.onnx --feed {feed}" for command in ("warm", "bench") for feed in FEEDS),
    *(f"{command} {model}.onnx --size t=4" for command in ("warm", "bench") for model in ("text", "empty", "missing")),
    *(f"warm m.onnx --size {size}" for size in ("t", "t=0", "t=9:3", "u=3", f"t={10**30}", f"t=1:{10**30}")),
    *(f"bench m.onnx --input={shape}" for shape in ("1,-4", "4", "2,4", f"1,{10**30}", f"{2**31},{2**31}")),
    *(
        f"{LAYER} --input={shape}"
        for shape in ("1,4,-9", "1,0,9", "1,4,0", "1,4", f"{2**31},4,{2**31}", "1," * 9 + "1")
    ),
    *(f"{LAYER} --{flag}" for flag in ("kernel=0", "kernel=3,3", "stride=0", "dilation=0", "padding=-1", "slot=nan")),
    *(f"{LAYER} --{flag}" for flag in ("threads=5000", "feed=x.npy", "json=.", f"out-channels={10**30}")),
    f"{LAYER} --transposed --padding 50",
    f"{LAYER} --transposed --output-padding 7",
    "bench m.onnx --input 1,4 --algorithm direct",
    "warm .",
]


def test_info_names_the_processor_the_peak_and_the_cache(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("processor", "bits", "threads", "GFLOP/s", "cache"))
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["peak_gflops"]["float32"] > 0


@pytest.fixture
def known_peak(monkeypatch):
    monkeypatch.setattr(faltung.bench.peak, "peak_flops", lambda dtype: 1e11)


@pytest.mark.usefixtures("known_peak")
class TestBench:
    @pytest.mark.parametrize("more", [[], ["--transposed", "--output-padding", "1", "--channels-last"]], ids=len)
    @pytest.mark.parametrize("mode", MODES)
    def test_checks_and_times_a_layer_beside_pytorch(self, mode, more, capsys):
        assert main([*OWN, *more, "--mode", mode, "--peers", "torch", "--json"]) == 0
        (case,) = json.loads(capsys.readouterr().out)["cases"]
        assert case["seconds"].keys() == {OURS, "torch"}
        assert case["speedup"] == case["seconds"]["torch"] / case["seconds"][OURS]
        assert case["algorithm"] in faltung.algorithms()

    def test_checks_a_model_against_onnx_runtime_and_times_each_step(self, tmp_path, capsys):
        text = "m (float[n, 4, t] x) => (float[n, 8, u] y) { c = Conv(x, w) y = Asinh(c) }"
        (tmp_path / "own.onnx").write_bytes(parse(text, w=normal(8, 4, 3)).SerializeToString())
        arguments = [*QUICK, str(tmp_path / "own.onnx"), "--peers", "onnxruntime", "--no-startup"]
        assert main(arguments) == 2 and "--input" in capsys.readouterr().err
        assert main([*arguments, "--input", "1,4,50"]) == 0
        text = capsys.readouterr().out
        assert all(words in text for words in ("1 of 1 results agree", "conv 3", "Of peak", "1 Asinh"))

    def test_times_a_models_start_and_its_changing_sizes(self, tmp_path, capsys, monkeypatch):
        monkeypatch.setattr(serving, "_WARM_STARTS", 1)
        model = parse("m (float[1, 4, t] x) => (float[1, 4, t] y) { y = Relu(x) }")
        (tmp_path / "own.onnx").write_bytes(model.SerializeToString())
        assert main([*QUICK, str(tmp_path / "own.onnx"), "--peers", "--size=t=40:60", "--requests=2", "--json"]) == 0
        starts, requests = json.loads(capsys.readouterr().out)["serving"]["own"].values()
        assert len(starts) == 3 and all(each["seconds"] > 0 for each in starts.values())
        assert len(requests) == 2 and all(0 < each["mean"] <= each["longest"] for each in requests.values())

    @pytest.mark.parametrize("line", MISTYPED)
    def test_a_mistyped_line_is_explained(self, line, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for name, element in (("m", "float"), ("text", "string")):
            model = parse(f"m ({element}[1, t] x) => ({element}[1, t] y) {{ y = Identity(x) }}")
            Path(f"{name}.onnx").write_bytes(model.SerializeToString())
        Path("empty.onnx").touch()
        np.save("x.npy", np.ones((1, 4), "f4"))
        np.savez("unnamed.npz", np.ones((1, 4), "f4"))
        np.savez("objects.npz", x=np.array([None]))
        with zipfile.ZipFile("other.zip", "w") as archive:
            archive.writestr("x", "text")
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        assert status == 2 and "faltung" in capsys.readouterr().err

    def test_writes_a_table_json_and_a_chart(self, tmp_path, capsys):
        files = ["--json", str(tmp_path / "times.json"), "--plot", str(tmp_path / "times.svg")]
        assert main([*OWN, "--dtype", "bfloat16", *files]) == 0
        assert "1 of 1 results agree" in capsys.readouterr().out
        assert json.loads((tmp_path / "times.json").read_text())["settings"]["dtype"] == "bfloat16"
        assert "custom" in (tmp_path / "times.svg").read_text()

    def test_a_wrong_result_is_not_timed_and_fails_the_run(self, monkeypatch, capsys):
        class Wrong:
            name = family = "wrong"

            def trial(self, settings):
                return Trial(np.ones(3), {OURS: lambda: lambda: np.full(3, np.nan)})

        monkeypatch.setitem(command.SUITES, "conv", [Wrong()])
        assert main([*QUICK, "--json"]) == 1
        (case,) = json.loads(capsys.readouterr().out)["cases"]
        assert not case["seconds"]
        assert "wrong result" in case["failures"][OURS]

    def test_names_pick_families_and_layers(self, capsys):
        assert main(["bench", "--list", "signal", "vit"]) == 0
        assert capsys.readouterr().out.split()[::2] == ["vit-patches", "fir-255-taps", "blur-1080p", "sobel-bank"]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["bench", "alexnet"], "--list"),
            (["bench", "--kernel", "3"], "--input"),
            ([*OWN, "--groups", "4"], "must divide"),
            ([*OWN, "--dilation", "9"], "window spans"),
            ([*OWN, "--plot", "chart.txt"], ".png"),
            ([*OWN, "--json", "no/such/folder.json"], "no folder"),
        ],
    )
    def test_bad_arguments_get_one_line(self, arguments, message, capsys):
        assert main(arguments) == 2
        assert message in capsys.readouterr().err


def test_bench_needs_no_pytorch():
    script = f"""
        sys.modules["torch"] = None
        from faltung.cli import main
        sys.exit(main({[*OWN, "--mode", "call"]}))
    """
    assert "1 of 1 results agree" in processes.run(script)


def test_every_named_layer_is_valid_and_named_once():
    assert len({case.name for case in CASES if case.layer.flops > 0}) == len(CASES)


@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 4, 9, 8), 6, (3, 2), (2, 1), (1, 0), (1, 2), 2),
        Layer((1, 3, 11), 3, 4, 3, 2, groups=3),
        Layer((2, 4, 5), 2, 3, 1, 0, 3, 2, True, 2),
    ],
)
def test_the_benchmarks_reference_is_the_defining_sum(layer):
    x, w, y = (Settings().random(shape, 0) for shape in (layer.input, layer.weight, layer.output))
    name = "conv_transpose" if layer.transposed else "conv"
    for wanted, suffix, operands in (
        ("y", "", (x, w)),
        ("x", "_grad_input", (y, w, x.shape)),
        ("w", "_grad_weight", (y, x, w.shape)),
    ):
        expected = getattr(definition, name + suffix)(*operands, **layer.options)
        np.testing.assert_allclose(layer.exact(wanted, x, w, y), expected, atol=1e-12)
