"""Indices and values as C. Under a vector loop a value is a scalar for each lane, loaded in vectors."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from tilewright.codegen.c import arithmetic
from tilewright.codegen.c.arithmetic import held_as, is_half
from tilewright.codegen.c.dialects import Dialect
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, IndexValue, Load, Op, Select, holds
from tilewright.ir.index import Atom, Div, Index, Lookup, Min, Mod, Var, const
from tilewright.lower.gpu.statements import VECTOR_BYTES, Kernel, for_all_lanes, run_start
from tilewright.lower.gpu.textures import TEXEL, Image

_INT_MAX = (1 << 31) - 1
_LONGEST_TEXT = 160


class Values:
    """Writes `lines`. No name from the program reaches them: buffers, loops and values are numbered."""

    def __init__(self, c: Dialect, kernel: Kernel, images: Mapping[Buffer, Image]) -> None:
        self.c, self.kernel, self.images = c, kernel, images
        self.lines: list[str] = []
        self.names: dict[Buffer | Var, str] = {}
        self.checks_indices = False
        self._numbers = itertools.count()
        self._known: ChainMap[tuple[Expr, Var | None], list[str]] = ChainMap()
        self._uses: Counter[Expr] = Counter()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def say(self, line: str) -> None:
        self.lines.append("  " * len(self._known.maps) + line)

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.say(f"{head} {{".lstrip())
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.say("}")

    def begin(self, value: Expr) -> None:
        """Start on a statement's value. Memory may have changed since the last."""
        for known in self._known.maps:
            known.clear()
        self._uses = Counter(operand for node in value.walk() for operand in node.operands)

    def named(self, text: str, kind: str) -> str:
        if text.isidentifier():
            return text
        self.say(f"const {kind} {(name := self.fresh('v'))} = {text};")
        return name

    # Indices

    def counter(self, reach: int) -> str:
        return "int" if reach < _INT_MAX else self.c.types["int64"]

    def index(self, e: Index) -> str:
        kind = self.counter(abs(e.const) + sum(abs(c) * max(-a.lo, a.hi) for a, c in e.terms))
        widen = f"({kind})" * (kind != "int")
        parts = [f"{widen}{self._atom(atom)}" + f" * {c}" * (c != 1) for atom, c in e.terms]
        return " + ".join(parts + [str(e.const)] * (e.const != 0 or not parts)).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Var():
                return self.names[atom]
            case Div(of, by) | Mod(of, by):
                if not by & (by - 1):  # shifts and masks floor, as indices do
                    step = f">> {by.bit_length() - 1}" if isinstance(atom, Div) else f"& {by - 1}"
                    return f"(({self.index(of)}) {step})" if by < _INT_MAX else self._divided(atom, of, by)
                return self._divided(atom, of, by)
            case Min(a, b):
                kind = self.counter(max(-a.lo, -b.lo, a.hi, b.hi))
                return f"min(({kind})({self.index(a)}), ({kind})({self.index(b)}))"
        assert isinstance(atom, Lookup)
        self.checks_indices = True
        return f"({self.counter(atom.hi)})tw_checked({self.value(atom.value)[0]}, {atom.extent}, status)"

    def _divided(self, atom: Atom, of: Index, by: int) -> str:
        lift = max(0, -(of.lo // by))
        lifted = self.index(of + lift * by)
        return (
            f"(({lifted}) / {by}{f' - {lift}' * bool(lift)})"
            if isinstance(atom, Div)
            else f"(({lifted}) % {by})"
        )

    def test(self, guards: Sequence[Index]) -> str:
        def one(guard: Index) -> str:
            rest = guard - guard.const
            if all(c < 0 for _, c in guard.terms):
                return f"{self.index(-rest)} < {guard.const + 1}"
            return f"{self.index(rest)} >= {-guard.const}"

        return " && ".join(map(one, guards))

    # Memory

    def element(self, buffer: Buffer, at: Index) -> str:
        return f"{self.names[buffer]}[{self.index(at)}]"

    def is_packed(self, buffer: Buffer) -> bool:
        """Whether it holds halves as their bits."""
        return is_half(buffer.dtype) and buffer not in self.kernel.private and buffer not in self.images

    def run(self, buffer: Buffer, at: Index, lane: Var | None) -> tuple[Index, int] | None:
        """The start of the lanes' elements and the width of the vectors that can move them, if any can."""
        if lane is None or buffer in self.kernel.private or at.lookups():
            return None
        image = buffer in self.images
        for width in (TEXEL,) if image else (16, 8, 4, 2):
            fits = lane.extent % width == 0 and width * dtypes.itemsize(buffer.dtype) <= VECTOR_BYTES
            aligned = width if image or self.c.api == "cuda" else 1
            if fits and (start := run_start(at, lane, aligned)) is not None:
                return start, width
        return None

    def vector(self, template: str, buffer: Buffer, at: Index, width: int, values: Sequence[str] = ()) -> str:
        vector = self.c.vector.format(type=self.c.types[buffer.dtype], lanes=width)
        address = f"&{self.element(buffer, at)}"
        return template.format(vector=vector, lanes=width, address=address, values=", ".join(values))

    def texel(self, buffer: Buffer, at: Index) -> str:
        image, number = self.images[buffer], at // TEXEL
        row = number // image.width
        parts = (number % image.width, row % image.height, row // image.height)
        return f"(int4)({', '.join(f'(int)({self.index(part)})' for part in parts)}, 0)"

    def stored(self, load: Load, lane: Var | None) -> list[str]:
        """The elements as memory has them."""
        buffer, [at] = load.buffer, load.at
        if not (run := self.run(buffer, at, lane)):
            return [self._one(buffer, e) for e in each_lane(at, lane)]
        assert lane is not None
        start, width = run
        vectors = [self._several(buffer, start + offset, width) for offset in range(0, lane.extent, width)]
        return [self.c.lane.format(name=name, lane=n) for name in vectors for n in range(width)]

    def _several(self, buffer: Buffer, at: Index, width: int) -> str:
        if buffer in self.images:
            return self.named(
                f"read_imagef({self.names[buffer]}, tw_sampler, {self.texel(buffer, at)})", "float4"
            )
        return self.named(
            self.vector(self.c.load, buffer, at, width), self.vector("{vector}", buffer, at, width)
        )

    def _one(self, buffer: Buffer, at: Index) -> str:
        if buffer not in self.images:
            return self.element(buffer, at)
        texel, n = self._several(buffer, at, TEXEL), self.named(self.index(at % TEXEL), "int")
        return f"({n} == 0 ? {texel}.s0 : {n} == 1 ? {texel}.s1 : {n} == 2 ? {texel}.s2 : {texel}.s3)"

    def bits(self, e: Expr, dtype: str, lane: Var | None) -> list[str]:
        """A value as memory holds that half type. A plain copy is not converted."""
        count = lane.extent if lane else 1
        if isinstance(e, Load) and e.dtype == dtype and self.is_packed(e.buffer):
            return self.stored(e, lane)
        if isinstance(e, Const):
            return [
                f"({self.c.types[dtype]}){np.array(e.value, dtypes.numpy_dtype(dtype)).view(np.uint16)}"
            ] * count
        e = e.value if isinstance(e, Cast) and dtypes.arithmetic(e.value.dtype) == "float32" else e
        return [f"tw_to_{dtype}({text})" for text in self.value(e, lane)]

    # Values

    def value(self, e: Expr, lane: Var | None = None, name: bool = False) -> list[str]:
        """One text for each lane, or just one without `lane`. With `name`, each is an identifier."""
        if lane and lane not in e.vars:
            return self.value(e, None, not isinstance(e, Const) or name) * lane.extent
        texts = self._known.get((e, lane)) or self._fresh_value(e, lane)
        if name or (not isinstance(e, Const) and (self._uses[e] > 1 or len(texts[0]) > _LONGEST_TEXT)):
            texts = self._known[e, lane] = [self.named(text, held_as(self.c, e.dtype)) for text in texts]
        return texts

    def _fresh_value(self, e: Expr, lane: Var | None) -> list[str]:
        c = self.c
        match e:
            case Const(value, dtype):
                return [arithmetic.literal(c, value, dtype)]
            case Load(buffer):
                form = (
                    f"tw_from_{e.dtype}({{}})"
                    if self.is_packed(buffer)
                    else "({} != 0)"
                    if e.dtype == "bool"
                    else "{}"
                )
                return [form.format(text) for text in self.stored(e, lane)]
            case IndexValue(of, dtype):
                return [f"(({c.types[dtype]})({self.index(at)}))" for at in each_lane(of, lane)]
            case Holds(test):
                return [f"({self.test([at])})" for at in each_lane(test, lane)]
            case Cast(inner, dtype):
                texts = self.value(inner, lane, dtypes.is_float(inner.dtype) and not dtypes.is_float(dtype))
                return [arithmetic.cast(c, text, inner.dtype, dtype) for text in texts]
            case Op(name, args):
                repeats = name in arithmetic.REPEATING and not (name == "div" and dtypes.is_float(e.dtype))
                operands = [self.value(arg, lane, repeats) for arg in args]
                return [arithmetic.operation(c, name, args[0].dtype, *texts) for texts in zip(*operands)]
        assert isinstance(e, Select)
        return self._select(e, lane)

    def _select(self, e: Select, lane: Var | None) -> list[str]:
        condition = uniform(e.condition, lane)
        if not any(side.operands or side.loads for side in (e.then, e.otherwise)):
            parts = (self.value(part, lane) for part in (condition, e.then, e.otherwise))
            return [f"({test} ? {then} : {otherwise})" for test, then, otherwise in zip(*parts)]
        if lane and lane in condition.vars:
            values = [e.substitute({lane: const(n)}) for n in range(lane.extent)]
            for value in values:
                self._uses.update(operand for node in value.walk() for operand in node.operands)
            return [self.value(value)[0] for value in values]
        [test], names = self.value(condition), [self.fresh("v") for _ in range(lane.extent if lane else 1)]
        self.say(f"{held_as(self.c, e.dtype)} {', '.join(names)};")
        for head, side in ((f"if ({test})", e.then), ("else", e.otherwise)):
            with self.block(head):
                for name, text in zip(names, self.value(side, lane)):
                    self.say(f"{name} = {text};")
        return names


def each_lane(e: Index, lane: Var | None) -> list[Index]:
    return [e.substitute({lane: const(n)}) for n in range(lane.extent)] if lane else [e]


def uniform(condition: Expr, lane: Var | None) -> Expr:
    """The same condition, free of `lane` if its comparisons agree in all lanes."""
    if lane is None or lane not in condition.vars:
        return condition
    return condition.rewrite(lambda e: holds(for_all_lanes(e.test, lane)) if isinstance(e, Holds) else e)
