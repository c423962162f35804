"""Traces each path through a module's method, and makes a fused program of it."""

import inspect
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn

from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.bytecode import UnfollowableError, is_literal
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.guards import Path
from warpgemm._convert.fusion.methods import Method, Program
from warpgemm._convert.fusion.norms import Norm, is_own_vector, is_root, may_be_norm
from warpgemm._convert.fusion.patterns import Fusion
from warpgemm._convert.fusion.recording import Recording, call_layer, call_unknown
from warpgemm._convert.fusion.rewriting import Rewriter
from warpgemm._convert.fusion.signatures import REQUIRED, Signature
from warpgemm._convert.fusion.steps import Step, ancestors, compile_graph
from warpgemm._convert.fusion.tracing import Trace, UnfollowableChildError
from warpgemm._convert.subclasses import original_class, own_class
from warpgemm._layer import decoding
from warpgemm._linear.layers import holds_layer, is_layer, is_unhooked
from warpgemm._mlp.layers import feed_forward, feed_forward_adding

# ruff: noqa: ANN401 - a method's arguments may be anything

MOST_PATHS = 16  # through one method, in one training mode. A call that takes another runs the original code.

_found: weakref.WeakValueDictionary[object, Method] = weakref.WeakValueDictionary()


def _module_of(layer: fx.Node | None) -> Any:
    return None if layer is None else layer.args[1]


def _name_of(layer: fx.Node) -> str:
    return ".".join(_module_of(layer).meta["path"])


def _formula(fusion: Fusion) -> str:
    """A submodule that holds all of its layers is named once."""
    owners = [_name_of(layer).rpartition(".")[0] for layer in (fusion.gate, fusion.up, fusion.down) if layer]
    owner = owners[0] if len(owners) > 1 and len(set(owners)) == 1 else ""

    def call(layer: fx.Node, argument: str) -> str:
        return f"{_name_of(layer).removeprefix(f'{owner}.')}({argument})"

    text = call(fusion.gate, "x")
    if fusion.gate_half is not None:
        text = f"{fusion.activation}-gated halves of {text}"
    elif fusion.activation:
        text = f"{fusion.activation}({text})" + (f" * {call(fusion.up, 'x')}" if fusion.up else "")
    text = (call(fusion.down, text) if fusion.down else text) + (" + residual" if fusion.residual else "")
    return f"{owner}: {text}" if owner else text


class _ModuleRewriter(Rewriter):
    """Shapes and dtypes are left for `feed_forward` to look at."""

    def __init__(self) -> None:
        self.formulas: list[str] = []
        self.layers: list[Path] = []
        self.crossed: set[Path] = set()  # children that hold a part of a fusion, but not all of it
        self.norms: set[Path] = set()  # children that are norms
        self.has_own_fusion = False  # that no child could make by itself
        self.depends_on_autocast = False

    def is_layer(self, node: fx.Node) -> bool:
        return node.target is call_layer

    def allows(self, fusion: Fusion) -> bool:
        return True

    def is_vector(self, node: fx.Node) -> bool:
        return is_own_vector(node)

    def argument_for(self, layer: fx.Node) -> Any:
        return _module_of(layer)

    def name_of(self, node: fx.Node) -> str:
        return _name_of(node)

    def reader_of(self, norm: Norm) -> fx.Node | None:
        users = [user for user in norm.result.users if not user.meta.get("is_metadata")]
        layers = [user.args[1] if user.meta.get("is_mlp") else user.meta.get("first_layer") for user in users]
        if not layers or not all(isinstance(layer, fx.Node) for layer in layers):
            return None
        reader: Any = layers[0]
        for lookup in ancestors(reader, lambda node: node < min(norm.nodes), most=len(reader.graph.nodes)) or ():
            if lookup > min(norm.nodes):  # which changes nothing, and so can move up
                min(norm.nodes).prepend(lookup)
        return reader  # type: ignore[no-any-return]

    def note(self, step: Step) -> None:
        # A sum and a norm gain too little to be worth following a whole block for.
        self._note_scopes(step.nodes, follows_children=bool(step.layers) or not any(map(is_root, step.nodes)))
        self.has_own_fusion |= bool(step.takers)
        self.formulas.append(step.formula)
        self.layers += [module.meta["path"] for module in step.layers]
        self.norms |= {node.meta["scopes"][-1] for node in step.nodes if is_root(node) and node.meta["scopes"]}

    def _note_scopes(self, nodes: Iterable[fx.Node], follows_children: bool = True) -> None:
        scopes = [set(node.meta.get("scopes", ())) for node in nodes if not node.meta.get("is_metadata")]
        if follows_children:
            self.crossed |= set.union(*scopes) - set.intersection(*scopes)
        self.has_own_fusion |= not set.intersection(*scopes)

    def emit(self, fusion: Fusion) -> fx.Node | None:
        if len(fusion.nodes) == 1:
            return None
        self._note_scopes(fusion.nodes)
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


def _attend(function: Any, _method: None, others: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, q, k, v, mask = args
    return decoding.attend(function, module, q, k, v, mask, {**kwargs, **others} if others else kwargs)


def _shorten_decoding(graph: fx.Graph) -> None:
    """By the form of a call. What is called is looked at when the program runs."""
    for node in graph.find_nodes(op="call_function", target=call_unknown):
        owner, method, others, *args = node.args
        if method == "update" and others is None and len(args) == 3 and not node.kwargs:
            node.target, node.args = decoding.update_cache, (owner, *args)
        elif method is None and len(args) == 5:
            node.target = _attend


class _Search:
    """For the programs of one method, in one training mode and for one kind of arguments."""

    def __init__(
        self,
        module: nn.Module,
        function: types.FunctionType,
        training: bool,
        any_arguments: bool,
        left: frozenset[Path],
    ) -> None:
        self._left = left
        self._settings = module, function, training, any_arguments
        self._questions: dict[str, Sequence[object]] = {}  # of the latest trace
        self._attends = False  # whether some path calls an attention function, or the like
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
                    outcomes = outcomes[:2] if self._attends else outcomes  # its shapes have the usual lengths
                    pending += [{**taken, question: outcome} for outcome in outcomes[1:]]
                    taken[question] = outcomes[0]
            self.fuses_every_path &= len(pending) <= MOST_PATHS
            del pending[MOST_PATHS:]

    def most_fused(self) -> int:
        """The layers and the fusions of the best of the programs."""
        return max((len(program.layers) + len(program.formulas) for program in self.programs), default=0)

    def _program(self, answers: Mapping[str, object]) -> Program | None:
        """A child is followed only if a fusion crosses its border. Else it is called, and fuses what it can itself."""
        called = set(self._left)
        refused: dict[str, Sequence[object]] = {}  # other answers to these may let a child be followed
        while True:
            recording = Recording(answers)
            try:
                trace = Trace(recording, *self._settings, called)
            except UnfollowableChildError as error:
                called.add(error.path)
                refused |= recording.questions
                continue
            finally:
                self._questions = refused | recording.questions
                self._attends |= bool(recording.graph.find_nodes(op="call_function", target=call_unknown))
            rewriter = _ModuleRewriter()
            rewriter.rewrite(recording.graph)
            if not rewriter.formulas:
                return None
            others = [node for node in recording.graph.nodes if operation(node) != "dropout"]  # T5 sees through that
            needless = {scope for node in others for scope in node.meta.get("scopes", ())} - rewriter.crossed
            norms = {path for path in rewriter.norms if may_be_norm(self._settings[0].get_submodule(".".join(path)))}
            if needless - norms <= called:
                break
            called |= needless - norms
        if not rewriter.has_own_fusion:
            return None

        trace.check()
        _shorten_decoding(recording.graph)
        compiled = compile_graph(recording.graph)
        if recording.assumes_one_dtype and not rewriter.layers:  # which is checked against a fused layer's
            return None
        needs_one_dtype = recording.assumes_one_dtype or rewriter.depends_on_autocast
        return Program(
            source=compiled.code,
            guards=guards.in_order(trace.guards, trace.objects),
            bindings=tuple(dict.fromkeys(trace.bindings)),
            formulas=tuple(rewriter.formulas),
            layers=tuple(rewriter.layers),
            norms=tuple(sorted(norms)),
            of_one_dtype=tuple(sorted(trace.layers)) if needs_one_dtype else (),
            run=type(compiled).forward,
        )


def _outline(module: nn.Module) -> tuple[Any, ...]:
    """Equal for the layers of a model that are worth only one search."""

    def attributes(one: nn.Module) -> Iterator[tuple[str, Any]]:
        for name, value in vars(one).items():
            if not name.startswith("_") and name not in ("training", "layer_idx"):
                yield name, value if is_literal(value) else id(value)
        yield from ((name, None if value is None else value.dim()) for name, value in one._parameters.items())

    return tuple((name, own_class(one), is_unhooked(one), *attributes(one)) for name, one in module.named_modules())


def _known_method(module: nn.Module, name: str, force: bool, left: frozenset[Path]) -> Method | None:
    """A search takes a quarter of a second for a transformer's layer, so its result serves every one like it."""
    key = _outline(module), original_class(module), name, force, left
    if (known := _found.get(key)) is not None and known.serves(module):
        return known
    if method := _method(module, name, force, left):
        _found[key] = method
    return method


def _method(module: nn.Module, name: str, force: bool, left: frozenset[Path]) -> Method | None:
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
        search = _Search(module, function, training, any_arguments=True, left=left)
        if optional or search.refusal:  # knowing the arguments may show more
            narrow = _Search(module, function, training, any_arguments=False, left=left)
            # The narrow search has the better reason for a refusal, unless the defaults make the code fail.
            has_better_reason = not search.programs and not (narrow.refusal and narrow.refusal.__cause__)
            if narrow.most_fused() > search.most_fused() or has_better_reason:
                search = narrow
                limits |= {f"leave {', '.join(optional)} unset": True} if optional and search.programs else {}
        limits |= {"take this branch": True} if search.programs and not search.fuses_every_path else {}
        searches.append(search)

    # A program that follows fewer children assumes less, and would take the calls of one that fuses more.
    in_eval, in_training = (sorted(search.programs, key=lambda program: -len(program.layers)) for search in searches)
    if programs := tuple(dict.fromkeys(in_eval + in_training)):
        orders = programs, tuple(dict.fromkeys(in_training + in_eval))
        return Method(kind, name, function, signature, orders, force, " and ".join(limits))
    if refusals := [search.refusal for search in searches if search.refusal]:
        raise refusals[-1]
    return None


def fused_methods(
    module: nn.Module, force: bool, left: frozenset[Path] = frozenset()
) -> tuple[tuple[Method, ...], str]:
    """Its `forward` if that fuses anything, or else the methods that it names; and why `forward` does not.

    The children in `left` are only called.
    """
    kind = original_class(module)
    if not holds_layer(module, 2) and (is_layer(module) or not may_be_norm(module)):
        return (), "it holds no layer"
    try:
        if forward := _known_method(module, "forward", force, left):
            return (forward,), ""
        reason = (
            "no activation or residual follows a layer alone" if module._modules else "it is no RMSNorm or LayerNorm"
        )
    except UnfollowableError as error:
        reason = f"its forward cannot be followed: it {error}"

    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    helpers = []
    for name in code.co_names if code else ():
        if not hasattr(nn.Module, name) and inspect.isfunction(inspect.getattr_static(kind, name, None)):
            try:
                helpers.append(_known_method(module, name, force, left))
            except UnfollowableError:
                continue
    return tuple(filter(None, helpers)), reason
