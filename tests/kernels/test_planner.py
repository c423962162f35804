"""The planner on described devices and builds, and `explain`."""

import itertools
import re

import pytest
import torch
from support.oracle import gpu_kernels, layer, profiled
from support.planning import DEVICES, KIB, plan

import warpgemm as wg
from benchmarks import sweep
from warpgemm import _C

KERNELS = {kernel.name: kernel for kernel in _C._kernels()}
EVERYTHING = "7.5 8.0 8.6 9.0 10.0 11.0 12.0+PTX"


def instance(chosen):
    """The table has one row for all of a kernel's run-time tiles."""
    if "swapped" not in chosen.kernel:
        return KERNELS[chosen.kernel]
    pattern = re.sub(r"_\d+x(\d+)_\dx\d_", r"_[0-9]+x\1_1x1_", chosen.kernel)
    return next(kernel for name, kernel in KERNELS.items() if re.fullmatch(pattern, name))


# For each build, the capabilities that have wgmma, and those that have Sm80's mma.sync. The others have Sm75's code if
# the build has any for them.
BUILDS = {
    EVERYTHING: ({90}, {80, 86, 87, 89, 100, 103, 110, 120, 121, 130}),
    "8.0+PTX": (set(), set(DEVICES) - {75}),
    "8.0": (set(), {80, 86, 87, 89}),
    "8.6": (set(), {86, 87, 89}),
    "9.0": ({90}, set()),
    "9.0+PTX": ({90}, {100, 103, 110, 120, 121, 130}),
    "7.5+PTX": (set(), set()),
    "12.0": (set(), {120, 121}),
}
TURING = {(75, EVERYTHING)} | {(capability, "7.5+PTX") for capability in DEVICES}


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("capability", DEVICES)
def test_picks_only_what_the_device_and_the_build_have(build, capability):
    wgmma, mma_sync = BUILDS[build]
    expected = "wgmma" if capability in wgmma else "mma.sync" if capability in mma_sync else "ATen"
    sizes = [(8, 768, 768), (512, 4096, 4096), (8192, 14336, 4096), (4095, 4097, 4099)]
    layouts = itertools.product([False, True], repeat=2)
    for size, transposed, dtype in itertools.product(sizes, layouts, [torch.float16, torch.bfloat16]):
        by_default = plan(*size, capability, build, dtype, transposed)
        assert by_default.instruction == ("wgmma" if expected == "wgmma" else "ATen")
        chosen = plan(*size, capability, build, dtype, transposed, batch_invariant=True)
        if expected == "ATen" and (capability, build) in TURING:
            assert (chosen.instruction, chosen.arch) == (("mma.sync", 75) if dtype == torch.float16 else ("fma", 50))
        else:
            assert (chosen.instruction, chosen.arch) == (expected, {"wgmma": 90, "mma.sync": 80}.get(expected)), chosen
        if chosen.kernel:
            kernel = instance(chosen)
            assert kernel.shared_bytes <= DEVICES[capability][2]
            assert kernel.dtype == ("fp16" if dtype == torch.float16 else "bf16")
            majors = (kernel.a_is_k_major, kernel.b_is_k_major)
            assert (
                kernel.loads_unaligned or majors == tuple(not t for t in transposed) or "copied first" in chosen.reason
            )


def test_says_why_aten_runs():
    assert "Rebuild warpgemm with TORCH_CUDA_ARCH_LIST=8.6" in plan(64, 64, 64, 86).reason
    assert "have not been measured on compute capability 8.9" in plan(64, 64, 64, 89, EVERYTHING).reason


def test_a_forced_class_runs_even_where_aten_is_faster():
    assert plan(64, 64, 64, 100, EVERYTHING, op_class=wg.OpClass.TensorOp).instruction == "mma.sync"


def test_an_older_architecture_can_be_asked_for_but_not_a_newer_one():
    assert plan(4096, 4096, 4096, arch=wg.Arch.Sm80).arch == wg.Arch.Sm80
    with pytest.raises(ValueError, match=r"for arch Sm90 .* These can: Simt \(Sm50\), TensorOp \(Sm80\), WmmaTensorOp"):
        plan(64, 64, 64, 80, "8.0", arch=wg.Arch.Sm90)


def test_tiles_grow_with_the_problem_and_fill_the_gpu():
    assert plan(128, 768, 768).tile[0] <= 64
    assert plan(4096, 4096, 14336).tile[:2] == (128, 256)
    assert plan(4096, 768, 3072).tile[:2] == (128, 192)  # 128 tiles: one wave
    assert plan(16384, 3072, 768, activation="gelu").kernel.endswith("pingpong")


@pytest.mark.parametrize("call", [{"n": 4097}, {"activation": "tanh"}], ids=str)
def test_a_lean_kernel_gets_only_common_calls(call):
    assert instance(plan(4096, 4096, 14336)).is_lean
    other = plan(4096, call.get("n", 4096), 14336, activation=call.get("activation"))
    assert other.instruction == "wgmma"
    assert not instance(other).is_lean


def best(work, *size):
    cycles = sweep.Problem(work, *size).estimates((132, 227 * 1024, 90, False), _C._rates())
    index, cluster_splits, workspace_splits, *_ = min(cycles, key=cycles.get)
    return _C._kernels()[index], cluster_splits, workspace_splits


def test_clusters_of_four_are_chosen_only_where_they_cost_no_further_wave():
    assert "_1x4_" in best("sparse", 1949, 4672, 1536)[0].name  # 320 tiles: three waves in any cluster
    assert "_1x2_" in best("sparse", 8192, 4096, 4096)[0].name  # 1024: eight waves, or nine in clusters of four


@pytest.mark.parametrize("size", [(777, 18944, 3584), (1576, 4096, 4096), (917, 3136, 2240)])
def test_a_ragged_row_count_gets_tiles_that_fit_it(size):
    chosen = plan(*size)
    assert "swapped" in chosen.kernel
    assert -size[0] % chosen.tile[0] < 0.05 * size[0]


def test_a_thin_output_gets_dot_products_unless_that_would_change_its_bits():
    for size in [(1, 4096, 4100), (10**6, 1, 64)]:
        assert "dot product" in plan(*size).reason
        assert plan(*size, batch_invariant=True).instruction == "wgmma"
    assert plan(1, 4096, 4096).instruction == "wgmma"
    assert plan(1, 768, 2304, transposed=(False, True)).instruction == "wgmma"


def test_a_long_weight_gradient_is_split_in_a_workspace_with_its_bias_too():
    assert best(sweep.WITH_BIAS, 40000, 768, 768)[2] > 1


def splits_k(*size, **request):
    return "K split among" in plan(*size, **request).reason


def test_k_is_split_only_for_a_small_output_and_never_under_batch_invariance():
    assert splits_k(16, 768, 8192)
    assert splits_k(768, 768, 65536, transposed=(True, True))
    assert splits_k(128, 128, 65536, capability=80, build="8.0", arch=wg.Arch.Sm80)
    assert not splits_k(4096, 4096, 4096)
    assert not splits_k(16, 768, 8192, batch_invariant=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("capability", DEVICES)
def test_batch_invariance_keeps_to_one_instruction(capability, dtype):
    sizes = itertools.product([1, 16, 100, 8192], [3, 768], [5, 4096])
    plans = [plan(*size, capability, EVERYTHING, dtype, batch_invariant=True) for size in sizes]
    assert len({(chosen.instruction, chosen.arch) for chosen in plans}) == 1
    assert plans[0].kernel


def test_few_rows_get_a_narrow_tile_on_mma_sync_too():
    assert plan(8, 4096, 4096, 80, "8.0", activation="gelu", arch=wg.Arch.Sm80).tile[:2] == (16, 32)


def test_an_unaligned_operand_is_copied_only_where_that_pays():
    assert "element by element" in plan(8, 8, 3).reason
    large = plan(4096, 768, 50257)
    assert large.instruction == "wgmma"
    assert "copied first" in large.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize("arch", [arch for arch in wg.Arch if arch <= wg.Arch.Sm90])
def test_every_architecture_has_a_kernel_for_every_dtype_within_its_shared_memory(arch, dtype):
    kib = {50: 48, 60: 48, 61: 48, 70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227}[arch]
    kernel = instance(plan(4096, 4096, 4096, dtype=dtype, arch=arch))
    assert kernel.arch <= arch
    assert kernel.shared_bytes <= kib * KIB
    assert kernel.dtype != "tf32"


def test_kernel_names_are_unique():
    assert len(KERNELS) == len(_C._kernels())


def test_explain_on_the_cpu_says_that_aten_runs():
    chosen = wg.explain(*layer(4, 8, 8, "cpu")[:2])
    assert (chosen.kernel, chosen.op_class, chosen.arch, chosen.tile) == (None,) * 4
    assert str(chosen) == "ATen runs: the tensors are on device cpu, not on a GPU"


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("size", [(16, 768, 768), (4096, 4096, 4096), (4096, 3072, 768)])
def test_explain_names_the_kernel_that_runs(size):
    x, w, b, _ = layer(*size, "cuda", torch.float32)
    assert wg.explain(x, w).instruction == "fma"
    with torch.autocast("cuda", torch.bfloat16), profiled() as events:
        chosen = wg.explain(x, w, b, activation="gelu")
        wg.linear(x, w, b, activation="gelu")
    assert (chosen.op_class, chosen.arch, chosen.instruction) == (wg.OpClass.TensorOp, wg.Arch.Sm90, "wgmma")
    (kernel,) = (name for name in gpu_kernels(events) if "HopperKernel" in name)
    assert (f"Swapped{chosen.tile[1]}" if "swapped" in chosen.kernel else "{}x{}".format(*chosen.tile)) in kernel
    assert chosen.kernel in str(chosen)


def test_a_dtype_that_no_kernel_knows_is_refused_and_not_taken_for_another():
    x = torch.ones(4, 8, dtype=torch.complex64)
    with pytest.raises(TypeError, match=r"no kernel takes a tensor of torch\.complex64"):
        _C._explain_for(x, x, device=(90, 132, 227 * 1024), build=[(90, False)])
