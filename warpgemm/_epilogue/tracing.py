"""Turns a Python function into a Program. PyTorch's `make_fx` traces it, and autograd gives the derivatives."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from warpgemm._epilogue.lowering import DECOMPOSED, LOWERINGS, Operand, Steps, Value
from warpgemm._epilogue.program import Program, UnsupportedError, check_length

# ruff: noqa: ANN401 - a node's arguments may be anything

_SHAPE = (4, 4)  # of every example, so that each gradient comes element by element, with no sum
_ignore_saved_tensor_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing  # it returns the former setting

_ROUNDINGS = {torch.float16: "to_fp16", torch.bfloat16: "to_bf16"}
_ALIASES = ("alias", "detach", "lift_fresh", "lift_fresh_copy")

# What a function might read of its examples, and so hold in the place of the real thing.
_READS_SHAPE = {
    "shape",
    "ndim",
    "size",
    "dim",
    "numel",
    "nbytes",
    "nelement",
    "stride",
    "__len__",
    "__iter__",
    "is_cuda",
    "is_cpu",
}
_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}


class _Watch(TorchFunctionMode):
    """Refuses what the trace would not show."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _READS_SHAPE:
            raise UnsupportedError(
                f"reads a tensor's {name}, but sees only single elements; capture the number instead"
            )
        if name in _READS_VALUES:
            raise UnsupportedError(f"calls {name} on a tensor, whose values only the GPU knows; use torch.where")
        if name in ("__getitem__", "__setitem__"):  # PyTorch records no slice that reaches past the example's end
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            if any(isinstance(index, slice) and index.stop is not None for index in indices):
                raise UnsupportedError("uses slice, which is not element-wise")
        return func(*args, **kwargs or {})


def _graph_of(fn: Callable[..., Any], products: int, are_masks: Sequence[bool]) -> fx.GraphModule:
    """From the inputs and an incoming gradient, to the result and each input's gradient."""

    def with_gradients(*given: Tensor) -> list[Tensor | None]:
        *inputs, incoming = given
        copies = [one.clone() for one in inputs]  # which it may change in place
        with _Watch():
            result = fn(*copies)
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"returns {type(result).__name__}, but must return one tensor")
        if any(copy._version for copy in copies[products:]):
            raise UnsupportedError("changes one of its tensors in place")
        trained = [one for one in inputs if one.requires_grad]
        if not result.requires_grad or result.shape != _SHAPE:
            return [result, *[None] * len(inputs)]
        gradients = iter(torch.autograd.grad(result, trained, incoming.to(result.dtype), allow_unused=True))
        return [result, *(next(gradients) if one.requires_grad else None for one in inputs)]

    def example(is_mask: bool) -> Tensor:
        return torch.ones(
            _SHAPE, dtype=torch.bool if is_mask else torch.float32, device="cpu", requires_grad=not is_mask
        )

    examples = [*map(example, [*[False] * products, *are_masks]), example(False).detach()]
    traced: fx.GraphModule = make_fx(with_gradients, get_decompositions(DECOMPOSED))(*examples)  # type: ignore[arg-type]
    return traced


def _ancestors(last: Any) -> set[fx.Node]:
    """With the node itself."""
    found = {last}
    for node in reversed(last.graph.nodes):
        found.update(node.all_input_nodes if node in found else ())
    return found


class _Translation:
    """Of a graph's nodes, in order. Nodes that share memory share a cell, which an op in place overwrites."""

    def __init__(self, module: fx.GraphModule, given: int) -> None:
        self.steps = Steps(given)
        self._module = module
        self._cells: dict[fx.Node, list[Operand]] = {}
        self._forward = _ancestors(module.graph.output_node().args[0][0])  # type: ignore[index]
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._cells[node] = [Value(len(self._cells))]
            elif node.op == "get_attr":
                self._cells[node] = [self._constant(node)]
            elif node.op == "call_function":
                self._cells[node] = self._call(node)

    def number_of(self, node: fx.Node | None) -> int | None:
        """Among the program's values."""
        return None if node is None else self.steps.value_of(self._read(node)).number

    def _read(self, node: fx.Node) -> Operand:
        operand = self._cells[node][0]
        # Autograd also detaches what it saves, but a second derivative must flow through that.
        is_detached = node.target is torch.ops.aten.detach.default and node in self._forward
        return self.steps.detach(operand) if is_detached else operand

    def _constant(self, node: fx.Node) -> float:
        """Only a number that the function itself makes into a tensor."""
        tensor = operator.attrgetter(str(node.target))(self._module)
        if tensor.numel() != 1 or not all("lift_fresh" in str(user.target) for user in node.users):
            raise UnsupportedError("captures a tensor; pass that as an argument")
        return float(tensor)

    def _call(self, node: fx.Node) -> list[Operand]:
        full_name = getattr(node.target, "__name__", "").partition(".")[0]
        name, first = full_name.removesuffix("_"), next(iter(node.all_input_nodes), None)
        if name in _ALIASES and first is not None:
            return self._cells[first]
        dtype = getattr(node.meta.get("val"), "dtype", torch.float32)
        name = name.replace("bitwise_", "logical_") if dtype == torch.bool else name
        try:
            if getattr(node.target, "namespace", None) not in ("aten", "prims") or dtype.is_complex:
                raise NotImplementedError
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._read)  # type: ignore[arg-type]
            result = LOWERINGS[name](self.steps, *args, **kwargs)
        except (KeyError, TypeError, NotImplementedError) as error:
            is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            shown = str(error) if isinstance(error, NotImplementedError) and error.args else name.strip("_")
            why = "which is not supported" if is_elementwise else "which is not element-wise"
            raise UnsupportedError(f"uses {shown.removeprefix('native_')}, {why}") from None
        result = self._rounded(result, dtype, is_cast=name in ("_to_copy", "convert_element_type", "copy", "add"))
        cell = self._cells[first] if name != full_name and full_name.endswith("_") and first is not None else [result]
        cell[0] = result
        return cell

    def _rounded(self, result: Operand, dtype: torch.dtype, is_cast: bool) -> Operand:
        """To a dtype that the function itself has asked for. A sum of truth values is a cast too."""
        if dtype in _ROUNDINGS:
            rounded: Operand = getattr(self.steps, _ROUNDINGS[dtype])(result)
            return rounded
        if dtype.is_floating_point and dtype.itemsize == 1:
            raise UnsupportedError(f"uses {dtype}, which is not supported")
        if dtype.is_floating_point or not is_cast:
            return result
        return self.steps.ne(result, 0) if dtype == torch.bool else self.steps.trunc(result)


def _trace(fn: Callable[..., Any], products: int, are_masks: Sequence[bool]) -> Program:
    module = _graph_of(fn, products, are_masks)
    translation = _Translation(module, products + len(are_masks) + 1)
    result, *gradients = map(translation.number_of, module.graph.output_node().args[0])  # type: ignore[arg-type]
    assert result is not None
    return Program(products, len(are_masks), tuple(translation.steps.all), result, tuple(gradients))


@contextlib.contextmanager
def _apart_from_caller() -> Iterator[None]:
    """The first call may come from anywhere: a checkpoint, an export, inference mode, autocast or torch.func."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.callback(_ignore_saved_tensor_hooks, _ignore_saved_tensor_hooks(True))
        for context in (
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            stack.enter_context(context)
        yield


def name_of(fn: Callable[..., Any]) -> str:
    """For messages."""
    return repr(getattr(fn.func if isinstance(fn, functools.partial) else fn, "__name__", type(fn).__name__))


def trace(fn: Callable[..., Any], products: int, are_masks: Sequence[bool]) -> Program:
    """`are_masks` says which of its tensors are bool."""
    try:
        with _apart_from_caller():
            program = _trace(fn, products, are_masks)
    except UnsupportedError as error:
        raise UnsupportedError(f"warpgemm.epilogue: {name_of(fn)} {error}") from None
    check_length(program, name_of(fn))
    return program
