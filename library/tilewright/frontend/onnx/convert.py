"""Walking a model's nodes: constants are folded, functions are expanded, and the rest become tensors."""

from __future__ import annotations

import enum
import math
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from tilewright.errors import ProgramError
from tilewright.frontend.graph.assemble import assemble
from tilewright.frontend.onnx import elementwise, layers, movement  # noqa: F401  (each fills OPERATORS)
from tilewright.frontend.onnx.model import inputs
from tilewright.frontend.onnx.node import OPERATORS, Array, Constants, Datum, Node
from tilewright.frontend.onnx.pooling import pooled
from tilewright.frontend.tensor import Tensor
from tilewright.ir import dtypes
from tilewright.ir.module import IRModule

OLDEST_OPSET = 7
MAX_NODES = 200_000
MAX_DEPTH = 32
MAX_FOLDED_ELEMENTS = 1 << 30

# Operators that are taken as the standard defines them, in terms of others.
EXPANDED = (
    *("Attention", "GroupNormalization", "MeanVarianceNormalization", "RotaryEmbedding"),
    *("Celu", "Elu", "Mish", "Selu", "Shrink", "Softsign", "Swish", "ThresholdedRelu"),
)
# Not worked out at load even on constants: they are random, or may not end, or are better compiled.
_NEVER_FOLDED = re.compile(
    r"Random.*|Bernoulli|Multinomial|Dropout|Loop|Scan|SequenceMap|Conv.*|.*Pool|.*Softmax"
)


class _Lost(enum.Enum):
    """What stands for a value that an unsupported operator leads to, while the walk looks for more."""

    CONSTANT = enum.auto()
    TENSOR = enum.auto()


Scope = MutableMapping[str, Datum | _Lost]
Opsets = Mapping[str, int]


def convert(model: ModelProto, shapes: Mapping[str, Sequence[int]]) -> IRModule:
    walker, given = _Walker(model), inputs(model.graph, shapes)
    results = walker.graph(model.graph, dict(given), _opsets(model), 0)
    if walker.unsupported:
        lines = [
            f"  {op}: {', '.join(nodes[:8])}" + (f" and {len(nodes) - 8} more" if len(nodes) > 8 else "")
            for op, nodes in walker.unsupported.items()
        ]
        raise ProgramError(
            "\n".join(["the model has operators that are not supported, at these nodes:", *lines])
        )
    outputs: dict[str, Tensor] = {}
    for info, result in zip(model.graph.output, results):
        assert not isinstance(result, _Lost)
        if info.name in given:
            raise ProgramError(f"{info.name} is both an input and an output; put an Identity node between")
        outputs[info.name] = walker.constants.tensor(result, info.name)
    return assemble([x for x in given.values() if isinstance(x, Tensor)], outputs, walker.constants.values)


def _opsets(owner: ModelProto | FunctionProto) -> Opsets:
    opsets = {_domain(entry.domain): entry.version for entry in owner.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise ProgramError(f"the model has opset {opsets['']}, but this onnx package knows only {newest}")
    return opsets


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _uses(node: NodeProto) -> Iterator[str]:
    """The names that `node` reads, in its branches too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _uses(inner))
        yield from (info.name for info in attribute.g.output)


def _array(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ProgramError(f"the weights of {tensor.name!r} are damaged: {error}") from None


class _Walker:
    def __init__(self, model: ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.constants = Constants()
        self.pooled: set[str] = set()
        self.unsupported: dict[str, list[str]] = {}
        self.count = 0

    def graph(self, graph: GraphProto, outer: Scope, opsets: Opsets, depth: int) -> list[Datum | _Lost]:
        scope: Scope = ChainMap({tensor.name: _array(tensor) for tensor in graph.initializer}, outer)
        return self.run(graph.node, [info.name for info in graph.output], scope, opsets, depth)

    def run(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope, opsets: Opsets, depth: int
    ) -> list[Datum | _Lost]:
        self.count += len(nodes)
        if self.count > MAX_NODES or depth > MAX_DEPTH:
            raise ProgramError(f"the limits are {MAX_NODES} nodes, in functions nested {MAX_DEPTH} deep")
        uses, live = Counter(outputs), []
        for node in reversed(nodes):
            if any(name in uses for name in node.output if name):
                uses.update(_uses(node))
                live.append(node)
        self.pooled = self.pooled if depth else pooled(live, outputs, scope)
        for node in _fold_batch_norms(live[::-1], uses, scope):
            label = repr(node.name) if node.name else f"the node that makes {node.output[0]!r}"
            try:
                results = self.node(node, label, scope, opsets, depth)
                if extra := [name for name in node.output[len(results) :] if name and name in uses]:
                    raise ProgramError(f"its output {extra[0]!r} is not supported")
            except ProgramError as error:
                raise ProgramError(f"{node.op_type}, {label}: {error}") from None
            except Exception as error:  # whatever a malformed node does to NumPy, onnx or an operator
                reason = " ".join(str(error.__cause__ or error).split())[:300] or type(error).__name__
                raise ProgramError(f"{node.op_type}, {label}, is not valid: {reason}") from error
            scope.update(zip(node.output, results))
        return [_find(scope, name) for name in outputs]

    def node(
        self, node: NodeProto, label: str, scope: Scope, opsets: Opsets, depth: int
    ) -> Sequence[Datum | _Lost]:
        given = [_find(scope, name) if name else None for name in node.input]
        op, domain = node.op_type, _domain(node.domain)
        if function := self.functions.get((node.domain, op, node.overload)):
            return self.call(function, node, given, {**opsets, **_opsets(function)}, depth)
        standard = domain == "" and onnx.defs.has(op, opsets.get("", 0), "")
        if standard and op == "If" and isinstance(test := given[0], np.ndarray):
            branch = onnx.helper.get_node_attr_value(node, "then_branch" if test.item() else "else_branch")
            return self.graph(branch, scope, opsets, depth + 1)
        data = given[:1] if op == "CastLike" else given
        varying = any(isinstance(x, Tensor) or x is _Lost.TENSOR for x in data)
        folds = standard and (op in ("Shape", "Size") or not (varying or _NEVER_FOLDED.fullmatch(op)))
        if not folds and not (standard and (op in OPERATORS or op in EXPANDED)):
            self.unsupported.setdefault(f"{domain}.{op}".lstrip("."), []).append(label)
            return [_Lost.TENSOR] * len(node.output)
        known = [x for x in given if not isinstance(x, _Lost)]
        if len(known) < len(given):
            return [_Lost.CONSTANT if folds else _Lost.TENSOR] * len(node.output)
        schema = onnx.defs.get_schema(op, opsets[""], "")
        if schema.since_version < onnx.defs.get_schema(op, max(opsets[""], OLDEST_OPSET), "").since_version:
            raise ProgramError(f"its meaning before opset {OLDEST_OPSET} is not supported")
        if not schema.min_input <= len(given) <= schema.max_input:
            raise ProgramError(f"it cannot take {len(given)} input(s)")
        if folds:
            return _fold(node, known, opsets[""])
        if op in EXPANDED:
            body = _definition(schema, node, known, opsets[""])
            defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
            return self.call(body, node, given, {**opsets, **_opsets(body)}, depth, defaults)
        seen = Node(node, schema, known, self.constants, not depth and node.output[0] in self.pooled)
        results = OPERATORS[op](seen)
        if ignored := seen.ignored():
            raise ProgramError(f"its {ignored[0]} is not supported")
        return [results] if isinstance(results, Tensor | np.ndarray) else results

    def call(
        self,
        function: FunctionProto,
        node: NodeProto,
        given: Sequence[Datum | _Lost | None],
        opsets: Opsets,
        depth: int,
        defaults: Iterable[onnx.AttributeProto] = (),
    ) -> list[Datum | _Lost]:
        scope: Scope = {name: x for name, x in zip(function.input, given) if x is not None}
        attributes = {a.name: a for a in (*defaults, *function.attribute_proto, *node.attribute)}
        body = FunctionProto(node=function.node).node
        _bind(body, attributes, set(function.input) - set(scope))
        wanted = [inner for inner, outer in zip(function.output, node.output) if outer]
        results = dict(zip(wanted, self.run(body, wanted, scope, opsets, depth + 1)))
        return [results.get(name, _Lost.TENSOR) for name in function.output]


def _find(scope: Scope, name: str) -> Datum | _Lost:
    if name not in scope:
        raise ProgramError(f"{name!r} is no input or weight, and no earlier node makes it")
    return scope[name]


def _bind(nodes: Iterable[NodeProto], attributes: Mapping[str, Any], absent: set[str]) -> None:
    """Put a call's attributes into a copy of a function's nodes, and take out the inputs that it lacks."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if not reference:
                _bind(attribute.g.node, attributes, absent)
            elif reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            else:
                del node.attribute[position]


def _definition(schema: Any, node: NodeProto, given: Sequence[Datum | None], opset: int) -> FunctionProto:
    """The function that the standard gives for an operator."""
    types = [onnx.TypeProto() for _ in given]
    for position, x in enumerate(given):
        if x is not None:
            code = onnx.helper.np_dtype_to_tensor_dtype(dtypes.numpy_dtype(str(x.dtype)))
            types[position] = onnx.helper.make_tensor_type_proto(code, x.shape)
    plain = schema.has_function
    versions = schema.function_opset_versions if plain else schema.context_dependent_function_opset_versions
    if not versions:
        raise ProgramError(f"it is not supported in opset {opset}")
    version = max((v for v in versions if v <= opset), default=min(versions))
    if plain:
        encoded = schema.get_function_with_opset_version(version)
    else:
        context = node.SerializeToString(), [t.SerializeToString() for t in types]
        encoded = schema.get_context_dependent_function_with_opset_version(version, *context)
    function: FunctionProto = FunctionProto.FromString(encoded)
    return function


def _fold(node: NodeProto, given: Sequence[Datum | None], opset: int) -> list[Array]:
    """The node's results, by the onnx package's evaluator. Of a tensor, only the shape and type are used."""
    arrays: list[Any] = [
        np.broadcast_to(np.zeros((), dtypes.numpy_dtype(x.dtype)), x.shape) if isinstance(x, Tensor) else x
        for x in given
    ]
    attributes = {attribute.name: attribute for attribute in node.attribute}
    size, shapes = 0, [x.shape for x in arrays if x is not None]
    match node.op_type:
        case "Identity":
            return arrays
        case "Constant" if "value" in attributes:
            return [_array(attributes["value"].t)]
        case "ConstantOfShape":
            fill = _array(attributes["value"].t) if attributes else np.zeros(1, np.float32)
            return [_repeated(fill.reshape(()), arrays[0].tolist())]
        case "Expand":
            return [_repeated(arrays[0], np.broadcast_shapes(shapes[0], arrays[1].tolist()))]
        case "Range":
            size = (arrays[1].item() - arrays[0].item()) // arrays[2].item()
        case "Tile":
            size = arrays[0].size * math.prod(arrays[1].tolist())
        case op if op in elementwise.BROADCASTING:
            size = math.prod(np.broadcast_shapes(*shapes))
    _check_size(size)
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(arrays)]
    outputs = [f"y{n}" for n in range(len(node.output))]
    alone = NodeProto(op_type=node.op_type, input=names, output=outputs, attribute=node.attribute)
    graph = GraphProto(node=[alone], output=[onnx.ValueInfoProto(name=name) for name in outputs])
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(graph, opsets={"": opset})
        results = evaluator.run(None, {name: x for name, x in zip(names, arrays) if name})
    return [np.asarray(result) for result in results]


def _check_size(size: float) -> None:
    if size > MAX_FOLDED_ELEMENTS:
        raise ProgramError(f"it makes a constant of {size} elements; the limit is {MAX_FOLDED_ELEMENTS}")


def _repeated(array: Array, shape: Sequence[int]) -> Array:
    _check_size(math.prod(shape))
    return np.broadcast_to(array, shape)


def _fold_batch_norms(nodes: list[NodeProto], uses: Counter[str], scope: Scope) -> Iterator[NodeProto]:
    """`nodes`, with each batch norm that alone reads a convolution moved into its weights and bias.

    This runs along with the walk, so `scope` holds the values of the nodes given out so far.
    """
    norms = {n.input[0]: n for n in nodes if n.op_type == "BatchNormalization" and len(n.input) == 5}
    waiting: dict[str, NodeProto] = {}
    for node in nodes:
        if node.op_type == "Conv" and node.output[0] in norms and uses[node.output[0]] == 1:
            waiting[node.output[0]] = node
        elif node.input and (conv := waiting.pop(node.input[0], None)):
            folded = layers.fold_batch_norm(conv, node, scope)
            yield from [folded] if folded else (conv, node)
        else:
            yield node
