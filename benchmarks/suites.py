"""What is timed on named shapes: each suite's shapes, and who competes on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgemm as wg
from benchmarks.shapes import BANDS

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Size = tuple[int, int, int]  # a layer's (M, N, K)

# (N, K) of Llama-3-8B's layers, and of those that BERT, GPT-2 and ViT base share.
LAYERS = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336), (2304, 768), (3072, 768), (768, 3072)]
ROWS = {"decode": (1, 16, 64), "mid": (128, 256, 512, 1024), "large": (2048, 4096, 8192)}
ODD = [(4096, 50257, 768), (4096, 768, 50257), (4096, 2730, 1024), (4096, 1024, 2730), (4095, 4097, 4099)]
GELU = [(16384, 3072, 768), (8192, 4096, 1024), (4096, 16384, 4096)]
SWIGLU = [(4096, 14336, 4096), (8192, 8192, 2048), (16384, 1536, 576)]
LONG = [(65536, 768, 768), (16384, 1536, 576), (65536, 128, 128)]
CUBE = (4096, 4096, 4096)
NAMES = ("dtypes", "families", *ROWS, "odd", "long", "invariant", "gelu", "swiglu", "train", "host")
PACKED_NAMES = (
    "sparse",
    "fp8",
    "int8",
    "int8_weight",
    "int4_weight",
    "act_order",
    "int8_grouped_weight",
    "fp8_block",
)  # in packed.py
MODEL_NAMES = ("models", "compiled")  # in models.py
DRAWN_NAMES = (*BANDS, "after_pytorch", "sustained", "random_train")  # in drawn.py
CLIFF_NAMES = ("thin", "rows")  # in cliffs.py
ROUTE_NAMES = ("passes", "layer_host")  # in routes.py
ALL_NAMES = (
    *NAMES,
    *DRAWN_NAMES,
    *CLIFF_NAMES,
    *ROUTE_NAMES,
    *PACKED_NAMES,
    "loss",
    "layers",
    "experts",
    "epilogue",
    *MODEL_NAMES,
)


@dataclass
class Case:
    """One row of the results. The ratio is the fastest peer's time over ours."""

    suite: str
    work: str
    size: Size
    operands: Sequence[tuple[tuple[int, ...], float]]  # the shape and standard deviation of each
    ours: Function
    peers: dict[str, Function]
    beside: dict[str, Function] = field(default_factory=dict)  # shown, but not part of the ratio
    inexact: tuple[str, ...] = ()  # of those, the ones that compute something else
    dtype: torch.dtype = torch.bfloat16
    allows_tf32: bool = False
    times_host: bool = False
    with_grad: bool = False
    shows_memory: bool = False
    prepare: Callable[..., list[Any]] | None = None  # adds other forms of the operands, which every contender is given
    shrinks: int = 1  # how many times fewer bytes than the operands the smallest of those forms has
    rivals: dict[str, Function] = field(default_factory=dict)  # the fastest of which gives a second ratio
    row_axis: int | None = None  # the first operand's axis that indexes the result's rows, if no other operand has one
    rounds: int = 9
    is_sustained: bool = False  # each contender runs alone for seconds, instead of in interleaved rounds
    seed: int | None = None  # that the size was drawn from


def _autotuned(function: Function, wanted: bool) -> dict[str, Function]:
    # The harness captures its own graphs.
    return {"max-autotune": torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)} if wanted else {}


def products(suite: str, size: Size, autotune: bool = False, dtype: torch.dtype = torch.bfloat16) -> Iterator[Case]:
    """The three products of a layer in training: forward, input gradient and weight gradient."""
    m, n, k = size
    x, weight, gradient = ((m, k), 1.0), ((n, k), k**-0.5), ((m, n), 1.0)
    beside = _autotuned(lambda x, w: F.linear(x, w), autotune)
    case = partial(Case, suite, dtype=dtype)
    yield case("forward", size, (x, weight), wg.linear, {"cuBLAS": F.linear}, beside, row_axis=0)
    yield case("input gradient", size, (gradient, weight), wg.gemm, {"cuBLAS": torch.mm}, row_axis=0)
    peers: dict[str, Function] = {"cuBLAS": lambda dy, x: dy.T @ x}
    yield case("weight gradient", size, (gradient, x), lambda dy, x: wg.gemm(dy.T, x), peers, row_axis=1)


def _as_sm80(x: Tensor, weight: Tensor) -> Tensor:
    with wg.use_arch(wg.Arch.Sm80):
        return wg.linear(x, weight)


def _invariant(x: Tensor, weight: Tensor) -> Tensor:
    with wg.batch_invariant():
        return wg.linear(x, weight)


def _eager_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _gelu(suite: str, work: str, size: Size) -> Case:
    m, n, k = size
    operands = (((m, k), 1.0), ((n, k), k**-0.5), ((n,), 1.0))
    return Case(
        suite, work, size, operands, lambda x, w, b: wg.linear(x, w, b, activation="gelu"), {"eager": _eager_gelu}
    )


def _gelu_cases(autotune: bool) -> Iterator[Case]:
    for size in GELU:
        case = _gelu("gelu", "forward", size)
        case.peers["torch.compile"] = torch.compile(_eager_gelu, dynamic=False)
        case.beside = {"bare cuBLAS": lambda x, w, b: F.linear(x, w), "bare warpgemm": lambda x, w, b: wg.linear(x, w)}
        case.inexact = tuple(case.beside)
        case.beside |= _autotuned(_eager_gelu, autotune)
        yield case
        tanh = _gelu("gelu", "tanh form", size)
        tanh.ours = lambda x, w, b: wg.linear(x, w, b, activation="gelu_tanh")
        tanh.peers = {"_addmm_activation": lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True)}
        yield tanh


def _eager_swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _swiglu(size: Size, autotune: bool) -> Case:
    """The weights are the halves of one, so that the bare product can take both."""
    m, n, k = size

    def eager(x: Tensor, both: Tensor) -> Tensor:
        return _eager_swiglu(x, *both.chunk(2))

    peers: dict[str, Function] = {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    bare: dict[str, Function] = {"bare cuBLAS": F.linear, "bare warpgemm": wg.linear}
    operands = (((m, k), 1.0), ((2 * n, k), k**-0.5))
    beside = bare | _autotuned(eager, autotune)
    return Case(
        "swiglu", "forward", size, operands, lambda x, w: wg.gated_linear(x, *w.chunk(2)), peers, beside, tuple(bare)
    )


def _training(block: Callable[..., Tensor]) -> Function:
    """A forward and a backward pass. The first operand is the output's gradient."""

    def step(gradient: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        y = block(*operands)
        return y, *torch.autograd.grad(y, operands, gradient)

    return step


def _eager_mlp(residual: Tensor, x: Tensor, w1: Tensor, w2: Tensor, b1: Tensor, b2: Tensor) -> Tensor:
    return F.linear(_eager_gelu(x, w1, b1), w2, b2) + residual


def _eager_gated_mlp(residual: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(_eager_swiglu(x, gate, up), down) + residual


def train(size: Size, is_gated: bool, adds_input: bool) -> Case:
    """The residual is the block's input if `adds_input`, and else a tensor of its own, as behind a norm."""
    m, n, k = size
    up, down = ((n, k), k**-0.5), ((k, n), n**-0.5)
    parameters = [up, up, down] if is_gated else [up, down, ((n,), 1.0), ((k,), 1.0)]
    fused: Callable[..., Tensor] = wg.gated_mlp if is_gated else wg.mlp
    unfused: Callable[..., Tensor] = _eager_gated_mlp if is_gated else _eager_mlp

    def ours(residual: Tensor, *rest: Tensor) -> Tensor:
        return fused(residual, *rest, residual=residual) if adds_input else fused(*rest, residual=residual)

    def eager(residual: Tensor, *rest: Tensor) -> Tensor:
        return unfused(residual, residual, *rest) if adds_input else unfused(residual, *rest)

    return Case(
        "train",
        "x + block(x)" if adds_input else "r + block(x)",
        size,
        [((m, k), 1.0)] * (2 if adds_input else 3) + parameters,
        _training(ours),
        {"eager": _training(eager), "torch.compile": _training(torch.compile(eager, dynamic=False))},
        with_grad=True,
        shows_memory=True,
    )


def _layer_sizes(*suites: str) -> list[Size]:
    return [(m, n, k) for suite in suites for m in ROWS[suite] for n, k in LAYERS]


def cases(suite: str, autotune: bool = False) -> Iterator[Case]:
    """`autotune` adds `torch.compile(mode="max-autotune")` beside each forward pass."""
    if suite in ROWS or suite == "odd":
        for size in ODD if suite == "odd" else _layer_sizes(suite):
            yield from products(suite, size, autotune)
    elif suite == "dtypes":
        for name, dtype in {"fp16": torch.half, "tf32": torch.float, "fp32": torch.float, "fp64": torch.double}.items():
            for case in products(suite, CUBE, autotune, dtype):
                yield replace(case, work=f"{name} {case.work}", allows_tf32=name == "tf32")
    elif suite == "families":
        yield replace(next(products(suite, CUBE)), work="mma.sync bf16", ours=_as_sm80)
        for n, k in LAYERS:
            yield replace(next(products(suite, (16, n, k))), work="mma.sync bf16, 16 rows", ours=_as_sm80)
        wmma = partial(wg.linear, op_class=wg.OpClass.WmmaTensorOp)
        yield replace(next(products(suite, CUBE, dtype=torch.half)), work="WMMA fp16", ours=wmma)
    elif suite == "long":
        yield from (list(products(suite, size))[-1] for size in LONG)
    elif suite == "invariant":
        yield from (replace(next(products(suite, size)), ours=_invariant) for size in _layer_sizes(*ROWS))
    elif suite == "gelu":
        yield from _gelu_cases(autotune)
    elif suite == "swiglu":
        yield from (_swiglu(size, autotune) for size in SWIGLU)
    elif suite == "train":
        yield from (train(size, size in SWIGLU, adds_input) for size in GELU + SWIGLU for adds_input in (True, False))
    elif suite == "host":
        for with_grad in (False, True):
            case = _gelu(suite, "with grad" if with_grad else "without grad", (8, 256, 256))
            case.times_host, case.with_grad = True, with_grad
            yield case
    else:
        raise ValueError(f"suite {suite!r} is unknown; the suites are {', '.join(ALL_NAMES)}")
