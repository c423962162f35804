"""`epilogue`: a product with the user's own element-wise function, in one kernel."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from warpgemm import _C
from warpgemm._epilogue import kernels, ops, tracing
from warpgemm._epilogue.autograd import EagerFormula
from warpgemm._epilogue.checks import HALVES, check_operands, check_tensors
from warpgemm._epilogue.program import MOST_TENSORS, UnsupportedError
from warpgemm._linear.functional import has_subclass, linear
from warpgemm._runtime import native
from warpgemm._runtime.native import Plan
from warpgemm._runtime.parity import product_dtype

Function = Callable[..., Tensor]


class Epilogue(Protocol):
    """What `epilogue` returns. The arguments of both are x, the weights, and the function's tensors."""

    def __call__(self, x: Tensor, /, *operands: Tensor) -> Tensor: ...
    def explain(self, x: Tensor, /, *operands: Tensor) -> Plan: ...


def _captured(fn: Function) -> list[Callable[[], Any]]:
    """A reader for each variable of its closure or its module that holds a number, or as yet nothing.

    Dynamo can follow these.
    """
    if not isinstance(fn, types.FunctionType):
        return []

    def read_cell() -> object:  # whose code is given each cell in the place of its own
        try:
            return fn
        except NameError:  # the cell is still empty
            return None

    def read_global(name: str) -> object:
        return variables.get(name)

    variables = fn.__globals__
    names = dict.fromkeys(one.argval for one in dis.get_instructions(fn) if one.opname == "LOAD_GLOBAL")
    readers: list[Callable[[], Any]] = [
        *(types.FunctionType(read_cell.__code__, globals(), closure=(cell,)) for cell in fn.__closure__ or ()),
        *(functools.partial(read_global, name) for name in names),
    ]
    return [read for read in readers if isinstance(read(), (int, float, types.NoneType))]


def _number_in(value: object) -> float | None:
    return guard_scalar(value) if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else None


def _why_uncompiled(x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor]) -> str | None:
    """Why the function must simply run, after a plain product."""
    if has_subclass(x, *weights, *tensors):
        return "an argument is a tensor subclass or a packed weight"
    if not x.is_cuda:
        return "the tensors are not on a GPU"
    if product_dtype(x) not in HALVES or any(one.dtype == torch.float64 and one.dim() for one in tensors):
        return "only 16-bit operands are compiled, with tensors of 16 or 32 bits"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func and forward-mode AD need PyTorch's own ops"
    return None


def _run_as_written(fn: Function, x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """As on the GPU, it computes in fp32 and rounds once."""
    dtype = product_dtype(x)
    products = [linear(x, weight, out_dtype=torch.float32 if dtype in HALVES else None) for weight in weights]
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype) if tensor.dim() else dtype
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False) if x.device.type != "meta" else contextlib.nullcontext():
        result = fn(*(one if one.dtype == torch.bool else one.to(wide) for one in (*products, *tensors)))
    return result.expand_as(products[0]).to(dtype)


def _prepared(
    name: str, x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor], list[Tensor], bool]:
    """As the kernels take them, after autocast; and whether a tensor promotes the result to fp32."""
    dtype = product_dtype(x)
    for weight in weights:
        if weight.dtype != dtype and product_dtype(weight) != dtype:
            raise TypeError(f"warpgemm.{name}: weight is {weight.dtype}, but must have the dtype of x, {dtype}")

    def prepared(tensor: Tensor) -> Tensor:
        if tensor.is_cuda and (tensor.dtype == dtype or tensor.dtype == torch.float32):
            return tensor
        return tensor.to(x.device, dtype if tensor.dtype == torch.bool else torch.float32)

    x, *weights = [one if one.dtype == dtype else one.to(dtype) for one in (x, *weights)]
    tensors = [prepared(one) for one in tensors]
    return x, weights, tensors, any(one.dtype != dtype and one.dim() > 0 for one in tensors)


def _check_at_once(fn: Function, products: int, program_for: Callable[[tuple[bool, ...]], object]) -> None:
    """It takes the tensors to be floats. If that is wrong, or anything else is, the first call will say so."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
    except ValueError:  # one of PyTorch's own functions
        return
    count = sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters) - products
    if count > MOST_TENSORS:
        raise ValueError(
            f"warpgemm.epilogue: {tracing.name_of(fn)} takes {count} tensors, but the limit is {MOST_TENSORS}"
        )
    try:
        program_for((False,) * max(count, 0))
    except UnsupportedError:
        raise
    except Exception:
        return


@overload
def epilogue(fn: Function, *, products: int = 1) -> Epilogue: ...
@overload
def epilogue(fn: None = None, *, products: int = 1) -> Callable[[Function], Epilogue]: ...
def epilogue(fn: Function | None = None, *, products: int = 1) -> Epilogue | Callable[[Function], Epilogue]:
    """Makes `fn(x @ weight.T, *tensors)` one kernel, as a differentiable function of `(x, weight, *tensors)`.

    `fn` gets the product in fp32, and may use element-wise ops, comparisons and `torch.where`; anything else raises. It
    is compiled at its first call on a GPU, and kept on disk. The result's `explain`, with the same arguments, says
    which kernel runs, and has the generated `source`.

    Args:
        fn: Its tensors broadcast to the result. Python numbers that it captures become constants.
        products: With 2, the result is a function of `(x, first_weight, second_weight, *tensors)`, and `fn` gets both
            products.
    """
    if type(products) is not int or products not in (1, 2):
        raise ValueError(f"warpgemm.epilogue: products must be 1 or 2, not {products!r}")
    if fn is None:
        return functools.partial(epilogue, products=products)
    if not callable(fn):
        raise TypeError(f"warpgemm.epilogue: fn must be a function, not {type(fn).__name__}")
    name, readers = f"epilogue {tracing.name_of(fn)}", _captured(fn)
    programs: dict[object, tuple[str, bool]] = {}

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def traced(are_masks: tuple[bool, ...], numbers: tuple[float | None, ...]) -> tuple[str, bool]:
        if (known := programs.get(key := (are_masks, numbers))) is None:
            program = tracing.trace(fn, products, are_masks)
            known = programs[key] = program.text(), program.backward_needs_products
        return known

    def program_for(are_masks: tuple[bool, ...]) -> tuple[str, bool]:
        """Its text, and whether backward needs the products. It is traced again if a captured number has changed."""
        known: tuple[str, bool] = traced(are_masks, tuple([_number_in(read()) for read in readers]))
        return known

    def divided(x: Tensor, operands: tuple[Tensor, ...]) -> tuple[Sequence[Tensor], Sequence[Tensor], tuple[str, bool]]:
        weights, tensors = operands[:products], operands[products:]
        if len(weights) < products:
            raise TypeError(f"warpgemm.{name}: it takes x and {products} weights, but got {len(weights)}")
        for one in (x, *operands):
            if not isinstance(one, Tensor) and not has_subclass(one):
                raise TypeError(f"warpgemm.{name}: an argument is a {type(one).__name__}; fn must capture its numbers")
        if not has_subclass(x, *operands):
            check_tensors(name, check_operands(name, x, weights), x, tensors)
        return weights, tensors, program_for(tuple([one.dtype == torch.bool for one in tensors]))

    def trains(*tensors: Tensor) -> bool:
        return torch.is_grad_enabled() and any(one.requires_grad for one in tensors)

    def call(x: Tensor, /, *operands: Tensor) -> Tensor:
        weights, tensors, (text, saves) = divided(x, operands)
        if _why_uncompiled(x, weights, tensors):
            return _run_as_written(fn, x, weights, tensors)
        x, weights, tensors, is_wide = _prepared(name, x, weights, tensors)
        is_trained = trains(x, *weights, *tensors)
        if ops.needs_dispatcher(x, *operands):
            codes = ops.mode_codes()
            return cast(Tensor, ops.formula_op(x, weights, tensors, text, is_wide, saves and is_trained, *codes)[0])
        form, codes = kernels.form_of(text, x.dtype, tensors, is_wide), native.mode_codes()
        if is_trained:
            return cast(Tensor, EagerFormula.apply((form, products, codes), x, *weights, *tensors))  # type: ignore[no-untyped-call]
        return kernels.forward(form, x, weights, tensors, False, *codes)[0]

    def explain(x: Tensor, /, *operands: Tensor) -> Plan:
        """Says which kernel a call with these arguments runs, and why. It compiles nothing."""
        weights, tensors, (text, saves) = divided(x, operands)
        if reason := _why_uncompiled(x, weights, tensors):
            form = kernels.form_of(text, product_dtype(x), tensors, False)
            shown = kernels.forward_functor(form) if form.dtype in HALVES else None
            return _C._with_source(None, f"the function runs as it is written, after the product: {reason}", shown)
        x, weights, tensors, is_wide = _prepared(name, x, weights, tensors)
        form, saves = kernels.form_of(text, x.dtype, tensors, is_wide), saves and trains(x, *weights, *tensors)
        plan = kernels.forward_kernels(form).explain(x, weights, tensors, saves, *native.mode_codes())
        return _C._with_source(plan, plan.reason, kernels.forward_functor(form))

    _check_at_once(fn, products, program_for)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):  # so that it pickles by the function's name
        setattr(call, attribute, getattr(fn, attribute, getattr(call, attribute)))
    call.explain = explain  # type: ignore[attr-defined]
    return cast(Epilogue, call)
