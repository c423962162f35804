"""`prune`, `compress`, `decompress` and `sparse_linear`."""

import copy
import io
import pickle

import pytest
import torch
from support.oracle import HALVES, assert_linear, layer, profiled, randn, relative_error, vendor_products
from support.packed import PATTERNS, sparsified

import warpgemm as wg

SHAPES = [(1, 1), (3, 3), (2, 5), (7, 64), (33, 130), (0, 8), (4, 0), (200, 1000)]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_decompress_undoes_compress(device, dtype):
    for shape in SHAPES:
        weight = sparsified(randn(*shape, device=device, dtype=dtype))  # with -0.0 too
        packed = wg.compress(weight)
        assert (packed.shape, packed.dtype, packed.device) == (weight.shape, dtype, weight.device)
        assert torch.equal(wg.decompress(packed), weight)
        assert torch.equal(wg.decompress(wg.compress(weight.T.contiguous().T)), weight)
        on_cpu = wg.compress(weight.cpu())
        assert torch.equal(on_cpu.values, packed.values.cpu())
        assert torch.equal(on_cpu.metadata, packed.metadata.cpu())


def test_each_pattern_is_kept_with_any_value(device):
    weight = torch.tensor([torch.nan, -torch.inf, 3, -4]).where(PATTERNS == 1, -0.0).to(device, torch.bfloat16)
    torch.testing.assert_close(wg.decompress(wg.compress(weight)), weight, rtol=0, atol=0, equal_nan=True)


def test_prune_keeps_the_two_largest_and_of_equals_the_first(device):
    weight = torch.tensor(
        [[1, -3, 2, 0.5, 5, 5, -5, 5, 1, 2, 3], [torch.nan, 9, 1, 8, 0, 0, 0, 0, -1, 1, 1]], device=device
    )
    expected = torch.tensor(
        [[0, -3, 2, 0, 5, 5, 0, 0, 0, 2, 3], [torch.nan, 9, 0, 0, 0, 0, 0, 0, -1, 1, 0]], device=device
    )
    torch.testing.assert_close(wg.prune(weight), expected, rtol=0, atol=0, equal_nan=True)
    assert weight[0, 0] == 1
    for shape in SHAPES:
        assert wg.compress(wg.prune(randn(*shape, device=device))).shape == shape


def test_a_weight_that_is_not_sparse_is_refused_at_its_first_fault(device):
    weight = wg.prune(randn(40, 100, device=device))
    weight[30, :4], weight[17, 96:99], weight[17, 72:76] = 1, 1, 1
    with pytest.raises(ValueError, match="not 2:4 sparse: at row 17, column 72, a group of four has 4 non-zeros"):
        wg.compress(weight)


def test_a_16_bit_weight_takes_nine_sixteenths():
    weight = torch.zeros(256, 768, dtype=torch.half)
    assert wg.compress(weight).nbytes == weight.nbytes * 9 / 16


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    "size",
    [(1, 1, 1), (1, 768, 300), ((2, 35), 131, 77), ((), 8, 64), (300, 520, 264), (0, 5, 8), (5, 0, 8), (5, 8, 0)],
)
def test_it_matches_the_dense_product(device, dtype, size):
    x, weight, bias, residual = layer(*size, device, dtype)
    weight = sparsified(weight)
    y = wg.sparse_linear(x, wg.compress(weight), bias, activation="gelu", residual=residual)
    assert y.is_contiguous()
    assert y.dtype == dtype
    assert_linear(y, x, weight, bias, residual, "gelu")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("arch", "instruction"), [(wg.Arch.Sm90, "wgmma.sp"), (wg.Arch.Sm80, "mma.sp"), (wg.Arch.Sm86, "mma.sp")]
)
@pytest.mark.parametrize("rows", [1, 2000])
def test_each_architecture_uses_its_sparse_instruction(arch, instruction, rows):
    x, weight, *_ = layer(rows, 1024, 2048, "cuda")
    packed = wg.compress(weight := wg.prune(weight))
    with wg.use_arch(arch), profiled() as events:
        plan, y = wg.explain(x, packed), wg.sparse_linear(x, packed)
    assert (plan.op_class, plan.instruction) == (wg.OpClass.SparseTensorOp, instruction)
    assert not vendor_products(events)
    assert_linear(y, x, weight)
    with wg.use_arch(wg.Arch.Sm75), pytest.raises(ValueError, match=r"bf16 sparse product .* SparseTensorOp"):
        wg.sparse_linear(x, packed)
    assert (
        "unpacked for a dense product, since no kernel multiplies it by torch.float32"
        in wg.explain(x.float(), packed.to(torch.float32)).reason
    )


def test_gradients_and_their_gradients(device):
    x, weight, bias, residual = (tensor.requires_grad_() for tensor in layer(3, 5, 9, device, torch.float64))
    packed = wg.compress(wg.prune(weight.detach()))

    def function(x, values, bias, residual):
        own = wg.SparseWeight(values, packed.metadata, packed.shape)
        return wg.sparse_linear(x, own, bias, activation="tanh", residual=residual)

    operands = (x, packed.values.requires_grad_(), bias, residual)
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, operands)


def test_the_gradient_of_the_values_is_the_dense_one_under_the_mask(device):
    x, weight, bias, incoming = layer(300, 200, 135, device)
    weight = wg.prune(weight).requires_grad_()
    (ours,) = torch.autograd.grad(wg.sparse_linear(x, wg.compress(weight), bias, activation="gelu"), weight, incoming)
    (dense,) = torch.autograd.grad(wg.linear(x, weight, bias, activation="gelu"), weight, incoming)
    assert torch.equal(ours == 0, weight == 0)
    assert relative_error(ours, dense * (weight != 0)) < 0.005


def test_a_weight_survives_copies_moves_and_files(device):
    packed = wg.compress(weight := wg.prune(randn(9, 70, device=device)))
    torch.save(packed, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), loaded, packed.to("cpu", torch.float32)):
        assert torch.equal(wg.decompress(other).to(weight), weight)
    with pytest.raises(ValueError, match="format version 9, but this release reads only 1"):
        loaded.__setstate__((9, "anything"))


def test_a_weight_may_be_an_argument_of_compiled_and_exported_code(device):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return wg.sparse_linear(x, weight, activation="relu")

    x, packed = randn(5, 70, device=device), wg.compress(wg.prune(randn(9, 70, device=device)))
    for run in (
        torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.export(Model(), (x, packed)).module(),
    ):
        assert torch.equal(run(x, packed), Model()(x, packed))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, w: wg.sparse_linear(x, wg.decompress(w)),
            TypeError,
            "weight must be the SparseWeight .*, not Tensor",
        ),
        (lambda x, w: wg.sparse_linear(x[:, :29], w), ValueError, "has 29 features, but weight expects 30"),
        (lambda x, w: wg.sparse_linear(x.half(), w), TypeError, "weight is torch.bfloat16, but must be torch.float16"),
        (lambda x, w: wg.sparse_linear(x.char(), w), TypeError, "x is torch.int8"),
        (lambda x, w: wg.sparse_linear(x, w, x[0]), ValueError, r"bias has shape \[30\]"),
        (lambda x, w: wg.sparse_linear(x, w.to("meta")), RuntimeError, "weight is on device meta"),
        (lambda x, w: wg.sparse_linear(x, w, activation="swish"), ValueError, "activation 'swish' is unknown"),
        (lambda x, w: wg.linear(x, w, op_class=wg.OpClass.Simt), ValueError, "op_class must be None or SparseTensorOp"),
        (lambda x, w: wg.compress(x[0]), ValueError, r"weight has shape \[30\]"),
        (lambda x, w: wg.prune(x.int()), TypeError, "not a torch.strided tensor of torch.int32"),
        (lambda x, w: w.to(torch.int8), TypeError, "torch.int8"),
        (lambda x, w: wg.SparseWeight(w.values, w.metadata, (6, 64)), ValueError, r"values has shape \[6, 16\]"),
        (lambda x, w: wg.SparseWeight(w.values, w.metadata * 0, w.shape), ValueError, "damaged at row 0, column 0"),
        (
            lambda x, w: torch.ops.warpgemm.sparse_linear(x, w.values, w.metadata[:, :2], in_features=30),
            ValueError,
            "metadata has shape",
        ),
    ],
)
def test_bad_arguments_are_named(device, call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 30, device=device), wg.compress(wg.prune(randn(6, 30, device=device))))
