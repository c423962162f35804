"""`torch.compile(model, backend="warpgemm")`: rewrites Dynamo's graph into our ops, and hands it to Inductor.

That graph is still above autograd, so a fused block gets its fused backward pass.
"""

import operator
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import torch._inductor.config
from torch import fx

from warpgemm._convert.fusion.canonical import are_equal, example, layer, mark_layers, shape_of
from warpgemm._convert.fusion.patterns import Fusion
from warpgemm._convert.fusion.rewriting import Rewriter
from warpgemm._epilogue.tails import fuse_tails
from warpgemm._loss.pattern import fuse_losses
from warpgemm._runtime import modes, native
from warpgemm._runtime.recomputation import has_memory_budget

# ruff: noqa: ANN401 - a node's arguments may be anything


class _OpRewriter(Rewriter):
    def is_layer(self, node: fx.Node) -> bool:
        return node.target is layer

    def is_vector(self, node: fx.Node) -> bool:
        return node.op in ("placeholder", "get_attr") and len(shape_of(node) or ()) == 1

    def argument_for(self, layer: fx.Node) -> Any:
        return layer.args[1:]

    def allows(self, fusion: Fusion) -> bool:
        """Nothing may broadcast or promote, and the result must have the layout that it had."""
        if has_memory_budget():
            return False
        result, product = example(fusion.result), example(fusion.down or fusion.gate)
        for first, second in [(fusion.gate, fusion.up), (fusion.down or fusion.gate, fusion.residual)]:
            if second and not (
                are_equal(shape_of(first), shape_of(second)) and example(first).dtype == example(second).dtype
            ):
                return False
        if fusion.gate_half is not None and not _has_equal_halves(fusion.gate):
            return False
        if fusion.residual and not example(fusion.residual).is_contiguous():
            return False
        return result is not None and result.dtype == product.dtype

    def emit(self, fusion: Fusion) -> fx.Node:
        graph, ops = fusion.gate.graph, torch.ops.warpgemm
        x, weight, bias = fusion.gate.args
        _, down, down_bias = fusion.down.args if fusion.down else (None, None, None)
        _, up, up_bias = fusion.up.args if fusion.up else (None, None, None)
        if fusion.gate_half is not None:
            weight, up = _halves(weight, fusion.gate_half)
            bias, up_bias = _halves(bias, fusion.gate_half)

        if fusion.up and fusion.down:
            op, tensors = ops.gated_mlp, [weight, up, down, bias, up_bias, down_bias, fusion.residual]
        elif fusion.up:
            op, tensors = ops.gated_linear, [weight, up, bias, up_bias]
        elif fusion.down:
            op, tensors = ops.mlp, [weight, down, bias, down_bias, fusion.residual]
        else:
            op, tensors = ops.linear, [weight, bias, fusion.residual]
        return graph.call_function(op.default, (x, *tensors), {"activation": fusion.activation, **modes.keywords})


def _has_equal_halves(product: fx.Node) -> bool:
    """Whether `chunk` divides its weight and its bias as it divides its columns."""
    width, bias = example(product).shape[-1], product.args[2]
    return are_equal([width % 2], [0]) and (bias is None or are_equal(shape_of(bias), [width]))


def _halves(parameter: Any, first: int) -> list[fx.Node | None]:
    if parameter is None:
        return [None, None]
    chunks = parameter.graph.call_method("chunk", (parameter, 2))
    return [parameter.graph.call_function(operator.getitem, (chunks, index)) for index in (first, 1 - first)]


def rewrite(module: fx.GraphModule, makes_epilogues: bool = False) -> None:
    """In place, with the graphs inside it, such as a checkpoint's."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            mark_layers(inner.graph)
            fuse_losses(inner.graph)
            _OpRewriter().rewrite(inner.graph)
            if makes_epilogues and not has_memory_budget():
                fuse_tails(inner.graph)
            inner.recompile()


def _guard_modes() -> None:
    """The graph now holds the modes, though the code that Dynamo traced never read them."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, DictGetItemSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    source = AttrSource(InstructionTranslator.current_tx().import_source(modes.__name__), "keywords")
    install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    for name in modes.keywords:
        install_guard(DictGetItemSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend. `mode` and `options` apply to this graph alone, and are Inductor's but for "warpgemm.epilogues"."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    _guard_modes()
    settings = {**list_mode_options(mode or "default"), **(options or {})}
    rewrite(module, makes_epilogues=bool(settings.pop("warpgemm.epilogues", False)))
    compiled: Any = compile_fx(module, inputs, config_patches=settings)
    return compiled  # type: ignore[no-any-return]


def add_to_cache_keys(version: str) -> None:
    """Our ops' decompositions and backward passes are traced into the graphs that the compiler caches on disk.

    Its keys cover this setting, which exists to give the versions of code that it cannot see.
    """
    config, own = torch._inductor.config, {"warpgemm": f"{version} {native.SOURCE_DIGEST}"}
    config.unsafe_marked_cacheable_functions |= own  # torch 2.16 notices only an assignment


def _has_entry_point() -> bool:
    return bool(metadata.entry_points(group="torch_dynamo_backends", name="warpgemm"))


# An installed package is found through its entry point. A checkout has none, and doing both would fail.
if not _has_entry_point():
    torch._dynamo.register_backend(compile_graph, "warpgemm")
