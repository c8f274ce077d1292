"""The kernels compile for GPUs that are not there, and the machine code has what their speed depends on."""

import itertools
import re
from dataclasses import replace

import pytest
from machine_code import GPUS, count, machine_code

from faltung.bench import conv_cases, cuda_cases
from faltung.core.algorithm import choose
from faltung.core.dtypes import BY_NAME
from faltung.core.spec import WindowSpec
from faltung.core.tensor import TensorDesc
from faltung.cuda import CONVOLUTIONS, language
from faltung.cuda.kernels.direct import CudaDirect
from faltung.cuda.kernels.windows import CudaWindows
from faltung.cuda.steps.copy import channels_last
from faltung.ops import conv, windows
from faltung.ops.specs import conv_spec

each = pytest.mark.parametrize
TARGETS = ["sm_80", "sm_90"]
PASSES = ("", "_grad_input", "_grad_weight")
# A division by what is not a constant goes by way of a float's reciprocal.
DIVISION = r"MUFU.RCP|I2F"
PRODUCTS = ("multiply_windows", "multiply_positions")


def problem_of(layer, suffix, dtype="float16", layout=channels_last, fused=False, **options):
    dtype, options["tf32"] = "float32" if dtype == "tf32" else dtype, dtype == "tf32"
    x, w, y = (layout(shape, BY_NAME[dtype]) for shape in (layer.input, layer.weight, layer.output))
    operation = getattr(conv, ("conv" + "_transpose" * layer.transposed + suffix).upper())
    operands, shape = {
        "": ((x, w), None),
        "_grad_input": ((y, w), layer.input),
        "_grad_weight": ((x, y) if layer.transposed else (y, x), layer.weight),
    }[suffix]
    addends = (TensorDesc.dense(layer.output[1:2], y.dtype), y) if fused else (None, None)
    return operation.describe(conv_spec(**layer.options, **options), shape, *operands, *addends, None).problem


def launches_of(problem, target, algorithm="auto"):
    return choose([each(GPUS[target]) for each in CONVOLUTIONS], problem, algorithm)[0].plan(problem).launches


def variant(launch):
    """What selection picks. Launches of one variant differ in a layer's constants and strides."""
    job, name = launch.job, launch.kernel.__name__
    if name in PRODUCTS:
        shape = job.tiling.tile_rows, job.tiling.tile_channels, job.terms.block
        return name, *shape, job.source.dtype.name, job.precision
    return name, job.tiling.along_channels, max(job.tiling.strips), launch.buffers[0].dtype.name


def benchmark_launches(target):
    found = {}
    choices = conv_cases.CASES, PASSES, ["float16", "tf32", "float32"], [channels_last, TensorDesc.dense]
    for case, suffix, dtype, layout in itertools.product(*choices):
        for launch in launches_of(problem_of(cuda_cases.filled(case.layer), suffix, dtype, layout), target):
            found[f"{case.name}{suffix}-{dtype}-{layout.__name__}-{launch.kernel.__name__}"] = launch
    return found


def steps(launch):
    """Of a product's loop. A single one has nothing to overlap with."""
    return getattr(launch.job, "steps", 0)


def factors(launch):
    job = launch.job
    return (job.source, getattr(job, "weights", None) or job.gradient) if launch.kernel.__name__ in PRODUCTS else ()


def loads(code):
    return set(re.findall(r"ld\.global\S*", code.ptx))


def assert_fit(launch, target):
    code, job = machine_code(launch, GPUS[target]), launch.job
    assert code.spills == 0
    assert code.shared_bytes <= GPUS[target].shared_bytes
    assert bool(count(code.sass, r"HG?MMA.*TF32")) == (getattr(job, "precision", "") == "tf32")
    rounds = getattr(job, "rounds", False) or any(factor.rounds for factor in factors(launch))
    assert ("cvt.rna.tf32.f32" in code.ptx) == rounds
    if launch.kernel.__name__ in PRODUCTS and (job.source.dtype.itemsize == 2 or job.precision == "tf32"):
        assert ("wgmma.mma_async" if target == "sm_90" else "mma.sync") in code.ptx
    if launch.kernel.__name__ in (*PRODUCTS, "sum_taps", "sum_positions") and job.tiling.index_type == "int32":
        assert not count(code.main_loop, DIVISION)
        # One batch of products stays in flight while the next is set up. Triton waits for integers in any kernel,
        # and for a second factor that is rounded in the loop, since that goes back to a single shared buffer.
        rounds_second = any(factor.rounds for factor in factors(launch)[1:])
        always_waits = count(code.main_loop, "IGMMA") or (rounds_second and count(code.main_loop, "HGMMA"))
        assert count(code.main_loop, r"WARPGROUP.DEPBAR.LE gsb0, 0x0") == bool(always_waits)
    if launch.kernel.__name__ in PRODUCTS and job.source.dtype.itemsize == 2 and steps(launch) > 1:
        assert set(re.findall(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\w+)", code.ptx)) == {"0x10"}
        # Only a bias and a residual are loaded in any other way.
        if launch.kernel.__name__ == "multiply_positions" or not any(launch.buffers[2:4]):
            assert not loads(code)
    return code


def assert_all_fit(launches, target):
    faults = {}
    for name, launch in launches.items():
        try:
            assert_fit(launch, target)
        except AssertionError as fault:
            faults[name] = str(fault).partition("\n")[0][:200]
    assert launches
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


@each("target", TARGETS)
def test_each_variant_that_the_benchmark_layers_select(target):
    launches = sorted(benchmark_launches(target).items(), key=lambda entry: steps(entry[1]))
    variants = {variant(launch): (name, launch) for name, launch in launches}
    # The targets share out the variants.
    assert_all_fit(dict(variants[key] for key in sorted(variants)[TARGETS.index(target) :: len(TARGETS)]), target)


@pytest.mark.slow
@each("target", GPUS)
def test_each_launch_of_the_benchmark_layers(target):
    """The targets take turns, and launches that are the same code are compiled once."""
    launches = benchmark_launches(target).items()
    distinct = {
        (each.kernel.__name__, repr(language.lower(each.job, stand_ins=True))): (name, each) for name, each in launches
    }
    assert_all_fit(dict(list(distinct.values())[list(GPUS).index(target) :: len(GPUS)]), target)


DENSE = conv_cases.Layer((16, 128, 28, 28), 128, 3, padding=1)
POINTWISE = conv_cases.Layer((64, 256, 56, 56), 128, 1)
DEPTHWISE = conv_cases.Layer((16, 128, 28, 28), 128, 3, padding=1, groups=128)


@each("target", TARGETS)
def test_a_dense_channels_last_layer_is_one_launch_with_vector_stores(target):
    (launch,) = launches_of(problem_of(DENSE, ""), target)
    assert set(re.findall(r"st\.global\S*", assert_fit(launch, target).ptx)) == {"st.global.v4.b32"}


@each("target", ["sm_80"])
def test_a_kernel_short_of_registers_is_seen_to_spill(target):
    (launch,) = launches_of(problem_of(DENSE, ""), target)
    launch.options["maxnreg"] = 32
    assert machine_code(launch, GPUS[target]).spills


@each("target", ["sm_90"])
def test_each_tf32_factor_is_rounded_once(target):
    """Either its copy rounds it or the product does. `assert_fit` finds the instruction in the PTX of both kinds."""
    for case, suffix, layout in itertools.product(conv_cases.CASES, PASSES, [channels_last, TensorDesc.dense]):
        launches = launches_of(problem_of(cuda_cases.filled(case.layer), suffix, "tf32", layout), target)
        rounded = {each.buffers[1].slot for each in launches if getattr(each.job, "rounds", False)}
        for launch in launches:
            for factor, buffer in zip(factors(launch), launch.buffers, strict=False):
                assert factor.rounds != (buffer.slot in rounded), case.name
    *copies, product = launches_of(problem_of(DENSE, "", "tf32"), target)
    assert all("cvt.rna.tf32.f32" in assert_fit(launch, target).ptx for launch in (*copies, product))


@each(
    "target,suffix,dtype",
    [("sm_90", "", "tf32"), ("sm_80", "_grad_input", "float16"), ("sm_80", "_grad_weight", "tf32")],
)
def test_a_1x1_layer_reads_channels_first_operands_where_they_lie_and_in_vectors(target, suffix, dtype):
    product, *rest = launches_of(problem_of(POINTWISE, suffix, dtype, TensorDesc.dense), target)
    assert [launch.kernel.__name__ for launch in rest] == ["add_in_order"] * (suffix == "_grad_weight")
    code = assert_fit(product, target)
    assert count(code.main_loop, "LDG(STS)?\\b") == count(code.main_loop, r"LDGSTS\S*\.128") > 0


@each("target", ["sm_86"])
def test_blocks_follow_the_shared_memory(target):
    for gpu in (GPUS[target], GPUS[target]._replace(shared_bytes=48 * 1024)):
        launch = CudaDirect(gpu).plan(problem_of(DENSE, "")).launches[-1]
        assert machine_code(launch, gpu).shared_bytes <= gpu.shared_bytes


@each("target", TARGETS)
@each("dtype,activation", [("bfloat16", "gelu"), ("float64", "tanh"), ("uint8", "relu6")])
def test_a_fused_product_of_other_types(target, dtype, activation):
    assert_fit(
        launches_of(problem_of(DENSE, "", dtype, fused=True, activation=activation), target, "direct")[-1], target
    )


@each("target", TARGETS)
def test_depthwise_loads_whole_vectors_of_channels(target):
    code = assert_fit(launches_of(problem_of(DEPTHWISE, ""), target, "depthwise")[-1], target)
    assert loads(code) == {"ld.global.v4.b32"}


def instructions_per_output(launch, code):
    job, tiling = launch.job, launch.job.tiling
    outputs = tiling.tile_rows * tiling.tile_channels * job.strip.results / (32 * launch.options["num_warps"])
    if launch.kernel.__name__ == "sum_positions":
        return len(code.main_loop) * job.bundles / outputs
    return (len(code.sass) + len(code.main_loop) * (job.terms // job.unroll - 1)) / outputs


@each("target", ["sm_90"])
@each("suffix", ["", "_grad_weight"])
@each("taps,layout,most", [(3, channels_last, 33), (3, TensorDesc.dense, 60), (7, channels_last, 130)])
def test_depthwise_reuses_its_loads(target, suffix, taps, layout, most):
    """An H100 starts 38 instructions for each half-precision output that its memory can read and write."""
    problem = problem_of(replace(DEPTHWISE, kernel=taps, padding=taps // 2), suffix, layout=layout)
    (launch,) = (each for each in launches_of(problem, target, "depthwise") if hasattr(each.job, "strip"))
    assert instructions_per_output(launch, assert_fit(launch, target)) <= most


@each("target", ["sm_80"])
def test_channels_first_operands_move_in_whole_vectors(target):
    copying, *_, product = launches_of(
        problem_of(replace(DENSE, input=(16, 128, 32, 32)), "", layout=TensorDesc.dense), target
    )
    assert loads(assert_fit(copying, target)) == {"ld.global.v4.b32"}
    assert set(re.findall(r"st\.global\S*", assert_fit(product, target).ptx)) == {"st.global.v4.b32"}


@each("target", ["sm_90"])
def test_float32_reads_its_weights_with_the_results_side_by_side(target):
    *_, launch = launches_of(problem_of(DENSE, "", "float32"), target, "direct")
    assert launch.job.weights.view.inner == 0
    assert count(assert_fit(launch, target).main_loop, "LDS.128") >= 32


@each("target", ["sm_90"])
def test_a_small_batch_is_split_to_fill_the_gpu(target):
    product, adding = launches_of(
        problem_of(conv_cases.Layer((1, 512, 7, 7), 512, 3, padding=1), "", fused=True), target
    )
    assert product.programs >= GPUS[target].processors // 2
    assert_all_fit({"product": product, "adding": adding}, target)


@each("suffix", PASSES)
@each("algorithm,dtype,target", [("direct", "bfloat16", "sm_90"), ("generic", "uint32", "sm_80")])
def test_64_bit_indices_and_a_padding_mode(algorithm, dtype, target, suffix, monkeypatch):
    monkeypatch.setattr(language, "NARROW_LIMIT", 0)
    layer = conv_cases.Layer((2, 64, 99), 64, 3, stride=2, padding=1)
    for launch in launches_of(problem_of(layer, suffix, dtype, padding_mode="reflect"), target, algorithm):
        assert_fit(launch, target)


def window_problems(dtype):
    x, y = (channels_last((2, 32, size, size), BY_NAME[dtype]) for size in (16, 8))
    spec = WindowSpec(kernel=3, stride=2, padding=1)
    return [
        windows.MAX_POOL.describe(spec._replace(return_indices=True), None, x, None),
        windows.MAX_POOL_GRAD.describe(spec, None, y, x, None),
        windows.AVG_POOL.describe(spec._replace(count_include_pad=False), None, x, None),
        windows.AVG_POOL_GRAD.describe(spec, x.shape, y, None),
        windows.UPSAMPLE_NEAREST.describe(WindowSpec(), 16, y, None),
        windows.UPSAMPLE_NEAREST_GRAD.describe(WindowSpec(), x.shape, y, None),
        windows.IM2COL.describe(spec, None, x, None),
        windows.COL2IM.describe(spec, (16, 16), TensorDesc.dense((2, 288, 64), x.dtype), None),
        windows.ADAPTIVE_AVG_POOL.describe(WindowSpec(), 5, x, None),
        windows.ADAPTIVE_MAX_POOL_GRAD.describe(WindowSpec(), None, y, x, None),
        windows.UPSAMPLE_LINEAR_GRAD.describe(WindowSpec(), x.shape, y._replace(dtype=BY_NAME["float32"]), None),
    ]


@each("target,dtype", [("sm_80", "uint64"), ("sm_90", "bfloat16")])
@each("index", range(11))
def test_pooling_resampling_and_patches(target, dtype, index):
    for launch in CudaWindows(GPUS[target]).plan(window_problems(dtype)[index].problem).launches:
        assert_fit(launch, target)
