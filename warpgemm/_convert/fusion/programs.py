"""Traces each path through a module's method, and makes a fused program of it."""

import inspect
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx, nn

from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.bytecode import UnfollowableError
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.guards import Path
from warpgemm._convert.fusion.methods import Method, Program
from warpgemm._convert.fusion.patterns import Fusion, Rewriter
from warpgemm._convert.fusion.recording import Recording, call_layer
from warpgemm._convert.fusion.signatures import REQUIRED, Signature
from warpgemm._convert.fusion.tracing import Trace, UnfollowableChildError, holds_layer
from warpgemm._convert.subclasses import original_class
from warpgemm._mlp.layers import feed_forward, feed_forward_adding

# ruff: noqa: ANN401 - a method's arguments may be anything

MOST_PATHS = 16  # through one method, in one training mode. A call that takes another runs the original code.


def _module_of(layer: fx.Node | None) -> Any:
    return None if layer is None else layer.args[1]


def _formula(fusion: Fusion) -> str:
    def call(layer: fx.Node, argument: str) -> str:
        return f"{'.'.join(_module_of(layer).meta['path'])}({argument})"

    text = call(fusion.gate, "x")
    if fusion.gate_half is not None:
        text = f"{fusion.activation}-gated halves of {text}"
    elif fusion.activation:
        text = f"{fusion.activation}({text})" + (f" * {call(fusion.up, 'x')}" if fusion.up else "")
    return (call(fusion.down, text) if fusion.down else text) + (" + residual" if fusion.residual else "")


class _ModuleRewriter(Rewriter):
    """Shapes and dtypes are left for `feed_forward` to look at."""

    def __init__(self) -> None:
        self.formulas: list[str] = []
        self.layers: list[Path] = []
        self.crossed: set[Path] = set()  # children that hold a part of a fusion, but not all of it
        self.depends_on_autocast = False

    def is_layer(self, node: fx.Node) -> bool:
        return node.target is call_layer

    def allows(self, fusion: Fusion) -> bool:
        return True

    def emit(self, fusion: Fusion) -> fx.Node | None:
        if len(fusion.nodes) == 1:
            return None
        scopes = [set(node.meta["scopes"]) for node in fusion.nodes]
        self.crossed |= set.union(*scopes) - set.intersection(*scopes)
        self.formulas.append(_formula(fusion))
        layers = [
            _module_of(node) for node in (fusion.gate, fusion.up if fusion.gate_half is None else None, fusion.down)
        ]
        self.layers += [layer.meta["path"] for layer in layers if layer]
        # Autocast computes a power in fp32, and only another layer would round it again.
        self.depends_on_autocast |= not fusion.down and any(operation(n) in ("pow", "square") for n in fusion.nodes)

        graph, total = fusion.result.graph, fusion.result
        arguments = (fusion.gate.args[0], *layers, fusion.residual, fusion.activation, fusion.gate_half)
        if fusion.residual is None:
            return graph.call_function(feed_forward, arguments)
        addition = "y += r" if is_in_place(total) else "r + y" if total.args[0] is fusion.residual else "y + r"
        return graph.call_function(feed_forward_adding, (*arguments, addition))


def _operate(name: str, first: Any, second: Any) -> Any:
    return getattr(operator, name)(first, second)


def _compile(graph: fx.Graph) -> fx.GraphModule:
    """By itself, fx would write `(-1) ** n` without its brackets, and let `k += 1` change the number's other names."""
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.target is getattr(operator, name, None) and (name == "pow" or name.startswith("i")):
            node.target, node.args = _operate, (name, *node.args)
    return fx.GraphModule(nn.Module(), graph)


class _Search:
    """For the programs of one method, in one training mode and for one kind of arguments."""

    def __init__(self, module: nn.Module, function: types.FunctionType, training: bool, any_arguments: bool) -> None:
        self._settings = module, function, training, any_arguments
        self._questions: dict[str, Sequence[object]] = {}  # of the latest trace
        self.programs: list[Program] = []
        self.refusal: UnfollowableError | None = None
        self.fuses_every_path = True

        pending: list[dict[str, object]] = [{}]
        for answers in pending:  # grows as it goes
            try:
                program = self._program(answers)
            except UnfollowableError as error:
                program, self.refusal = None, self.refusal or error
            self.programs += [program] if program else []
            self.fuses_every_path &= program is not None
            taken = dict(answers)
            for question, outcomes in self._questions.items():
                if question not in answers:
                    pending += [{**taken, question: outcome} for outcome in outcomes[1:]]
                    taken[question] = outcomes[0]
            self.fuses_every_path &= len(pending) <= MOST_PATHS
            del pending[MOST_PATHS:]

    def fused_layers(self) -> int:
        """In the best of the programs."""
        return max((len(program.layers) for program in self.programs), default=0)

    def _program(self, answers: Mapping[str, object]) -> Program | None:
        """A child is followed only if a fusion crosses its border. Else it is called, and fuses what it can itself."""
        called: set[Path] = set()
        while True:
            recording = Recording(answers)
            self._questions = recording.questions
            try:
                trace = Trace(recording, *self._settings, called)
            except UnfollowableChildError as error:
                called.add(error.path)
                continue
            rewriter = _ModuleRewriter()
            rewriter.rewrite(recording.graph)
            if not rewriter.formulas:
                return None
            others = [node for node in recording.graph.nodes if operation(node) != "dropout"]  # T5 sees through that
            needless = {scope for node in others for scope in node.meta.get("scopes", ())} - rewriter.crossed
            if needless <= called:
                break
            called |= needless

        trace.check()
        compiled = _compile(recording.graph)
        needs_one_dtype = recording.assumes_one_dtype or rewriter.depends_on_autocast
        return Program(
            source=compiled.code,
            guards=guards.in_order(trace.guards),
            bindings=tuple(dict.fromkeys(trace.bindings)),
            formulas=tuple(rewriter.formulas),
            layers=tuple(rewriter.layers),
            of_one_dtype=tuple(sorted(trace.layers)) if needs_one_dtype else (),
            run=type(compiled).forward,
        )


def _method(module: nn.Module, name: str, force: bool) -> Method | None:
    kind = original_class(module)
    function = inspect.getattr_static(kind, name)
    if not inspect.isfunction(function):
        raise UnfollowableError("is not a Python function")
    signature = Signature.of(function)
    optional = [
        name for name, default in zip(signature.names, signature.defaults, strict=True) if default is not REQUIRED
    ]

    searches, limits = [], {"pass only named parameters": True} if signature.reads_other_arguments else {}
    for training in (False, True):
        search = _Search(module, function, training, any_arguments=True)
        if optional or search.refusal:  # knowing the arguments may show more
            narrow = _Search(module, function, training, any_arguments=False)
            # The narrow search has the better reason for a refusal, unless the defaults make the code fail.
            has_better_reason = not search.programs and not (narrow.refusal and narrow.refusal.__cause__)
            if narrow.fused_layers() > search.fused_layers() or has_better_reason:
                search = narrow
                limits |= {f"leave {', '.join(optional)} unset": True} if optional and search.programs else {}
        limits |= {"take this branch": True} if search.programs and not search.fuses_every_path else {}
        searches.append(search)

    if programs := tuple(dict.fromkeys(program for search in searches for program in search.programs)):
        return Method(kind, name, function, signature, programs, force, " and ".join(limits))
    if refusals := [search.refusal for search in searches if search.refusal]:
        raise refusals[-1]
    return None


def fused_methods(module: nn.Module, force: bool) -> tuple[tuple[Method, ...], str]:
    """Its `forward` if that fuses anything, or else the methods that it names; and why `forward` does not."""
    kind = original_class(module)
    if not holds_layer(module, 2):
        return (), "it holds no layer"
    try:
        if forward := _method(module, "forward", force):
            return (forward,), ""
        reason = "no activation or residual follows a layer alone"
    except UnfollowableError as error:
        reason = f"its forward cannot be followed: it {error}"

    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    helpers = []
    for name in code.co_names if code else ():
        if not hasattr(nn.Module, name) and inspect.isfunction(inspect.getattr_static(kind, name, None)):
            try:
                helpers.append(_method(module, name, force))
            except UnfollowableError:
                continue
    return tuple(filter(None, helpers)), reason
