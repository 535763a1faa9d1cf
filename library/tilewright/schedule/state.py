"""What primitives work on: a module, the trace so far, and the source of decisions."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.index import Var
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import Block, Loop, Node, Path, PrimFunc
from tilewright.schedule.instruction import BlockRV, ExprRV, Instruction, InstructionKind, LoopRV
from tilewright.schedule.trace import Choice, Trace, distance, frozen, handles

P = ParamSpec("P")
R = TypeVar("R")
_BLOCK_PARAMETERS = frozenset(("block", "block_or_loop", "scope_block", "consumer_blocks"))


class State:
    """`func` is the function being worked on. A primitive that raises leaves everything as it was.

    `decisions` pins named decisions. The others are drawn by weight, or with `greedy`, the heaviest is taken.
    """

    def __init__(
        self,
        program: PrimFunc | IRModule,
        seed: int | None = None,
        decisions: Mapping[str, Any] | None = None,
        greedy: bool = False,
    ) -> None:
        self._module = as_module(program)
        self._functions = dict(self._module.functions)
        self.function = "main" if "main" in self._functions else next(iter(self._functions), "main")
        self.trace = Trace()
        self.rng = random.Random(seed)
        self.pinned, self.greedy = decisions or {}, greedy
        # Loops of extent 1 vanish from indices. These came from a reduce loop, which rfactor needs to know.
        self.unit_reduce_loops: set[Var] = set()
        self._handles: set[int] = set()
        self._running: dict[str, Any] | None = None  # the arguments that the running primitive records
        self._before = self._functions

    @property
    def func(self) -> PrimFunc:
        return self._functions[self.function]

    @func.setter
    def func(self, func: PrimFunc) -> None:
        self._functions = {**self._functions, self.function: func}

    @property
    def mod(self) -> IRModule:
        return replace(self._module, functions=self._functions)

    def work_on(self, func_name: str) -> None:
        if func_name not in list(self._functions):
            raise ScheduleError(unknown("function", func_name, self._functions))
        self.function = func_name

    def copy(self) -> Self:
        """A fork, in which the handles made so far stay valid."""
        fork = copy.copy(self)
        fork.trace, fork._handles = self.trace.copy(), set(self._handles)
        fork.rng = random.Random(self.fork_seed())
        return fork

    def seed(self, seed: int) -> None:
        self.rng.seed(seed)

    def fork_seed(self) -> int:
        return self.rng.getrandbits(31)

    def show(self) -> None:
        print(self.func.script() if len(self._functions) == 1 else self.mod.script())

    # Handles

    def get(self, rv: BlockRV | LoopRV | int) -> Any:
        """What a handle stands for now: a Block (for the root, the function), a Loop or an int."""
        if isinstance(rv, int):
            return int(rv)
        if not isinstance(rv, BlockRV | LoopRV) or rv.function not in self._functions:
            raise ScheduleError(f"expected a block, a loop or a number of this schedule, not {rv!r:.60}")
        working, self.function = self.function, rv.function
        try:
            if isinstance(rv, LoopRV):
                return self.loop(rv)[-1]
            return self.func if rv.name == "root" else self.block(rv)
        finally:
            self.function = working

    def has_block(self, block: BlockRV | str) -> bool:
        if isinstance(block, str):
            return block == "root" or block in self.func.blocks
        return block.name == "root" or block.name in self._functions[block.function].blocks

    def block(self, rv: object) -> Block:
        if not isinstance(rv, BlockRV):
            raise ScheduleError(f"expected a block, not {rv!r:.60}")
        if rv.name == "root":
            raise ScheduleError("this step needs a block that computes something, not the root")
        if rv.function != self.function or rv.name not in self.func.blocks:
            raise ScheduleError(f"block {rv.name!r} is no longer in {self.function}: a step removed it")
        return self.func.blocks[rv.name]

    def loop(self, rv: object) -> Path:
        """The loops from the outermost down to this one."""
        if not isinstance(rv, LoopRV) or rv.var is None:
            raise ScheduleError(f"expected a loop, not {rv!r:.60}")
        for _, path in self.func.leaves:
            for depth, loop in enumerate(path):
                if loop.var is rv.var:
                    return path[: depth + 1]
        raise ScheduleError(
            f"loop {rv.var} is no longer in {self.function}: a step replaced it. Call get_loops again"
        )

    def block_rv(self, name: str) -> BlockRV:
        return BlockRV(self.function, name)

    def loop_rv(self, var: Var) -> LoopRV:
        return LoopRV(self.function, var)

    def refusal(self, reason: str, *at: Node | Var) -> ScheduleError:
        """An error that points at loops and blocks of the program as it was before this step."""
        func = self.func if self._running is None else self._before[self.function]

        def listing() -> str:
            from tilewright.ir.script import print_func

            marks = [n.var if isinstance(n, Loop) else n.name if isinstance(n, Block) else n for n in at]
            return print_func(func, point_at=[mark for mark in marks if isinstance(mark, Var | str)])

        return ScheduleError(reason, listing)

    # Recording

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo the steps made inside, if an error leaves."""
        functions, count = self._functions, len(self.trace.instructions)
        try:
            yield
        except BaseException:
            self._functions = functions
            for step in self.trace.instructions[count:]:
                self._handles.difference_update(map(id, step.outputs))
                self.trace.pop()
            raise

    def record(self, **arguments: Any) -> None:
        """Have the running instruction remember these values instead of the ones that it was given."""
        assert self._running is not None
        self._running.update(arguments)

    def run(self, kind: InstructionKind, arguments: dict[str, Any], replaying: bool = False) -> Any:
        """Apply one instruction and record it. Primitives that it calls in turn are not recorded."""
        if self._running is not None:
            return self._nested(kind, self._with_handles(kind, arguments))
        working = self.function
        with self.transaction():
            arguments = self._with_handles(kind, arguments)
            self._running = final = {**kind.defaults, **arguments}
            self._before = self._functions
            try:
                for rv in handles([arguments.get(name) for name in kind.inputs]):
                    if id(rv) not in self._handles:
                        raise ScheduleError("it was given a handle from another schedule")
                    if not isinstance(rv, ExprRV):
                        self.function = rv.function
                result = kind.call(self, arguments)
            except ScheduleError as error:
                listing = error.listing or self.refusal("").listing
                raise ScheduleError(f"{kind.method}: {error.reason}", listing) from None
            except RecursionError:
                raise ScheduleError(f"{kind.method}: the program would nest too deeply") from None
            except TypeError as error:
                if not replaying:
                    raise
                raise ScheduleError(f"{kind.method}: the trace gives it wrong arguments ({error})") from None
            finally:
                self._running, self.function = None, working
            inputs = [final[name] for name in kind.inputs]
            if kind.spread:
                inputs[-1:] = inputs[-1]
            attrs = tuple([final[name] for name in kind.attrs])
            step = Instruction(kind, tuple(inputs), attrs, tuple(handles(result)))
            self.trace.append(step, final["decision"] if kind.samples else None)
            if "_offer" in final:
                self.trace.offers[step] = final["_offer"]
            self._handles.update(map(id, step.outputs))
            kind.returns_list |= isinstance(result, list)
        return result

    def _nested(self, kind: InstructionKind, arguments: dict[str, Any]) -> Any:
        """A primitive inside another. Only its decision is kept, as the decision of the outer one."""
        inner: dict[str, Any] = {}
        outer, self._running = self._running, inner
        assert outer is not None
        try:
            if kind.samples and arguments.get("decision") is None and outer.get("decision", ...) is not None:
                raise ScheduleError(
                    f"what {kind.method} draws here would not replay; a primitive may draw once, if it has "
                    f"a `decision=None` parameter and passes that on"
                )
            result = kind.call(self, arguments)
        finally:
            self._running = outer
        outer.update({key: inner[key] for key in ("decision", "_offer") if key in inner})
        return result

    def _with_handles(self, kind: InstructionKind, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as plain values. Blocks may be given by name, as in TVM."""

        def handle(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(handle, value))
            if isinstance(value, str):
                return self.run(InstructionKind.get("GetSBlock"), {"name": value})
            return value

        try:
            plain = {k: v if k in kind.guides else frozen(v) for k, v in arguments.items()}
            return {k: handle(v) if k in _BLOCK_PARAMETERS else v for k, v in plain.items()}
        except RecursionError:
            raise self.refusal("an argument nests too deeply") from None

    # Decisions

    def pinned_decision(self, kind: str) -> Any:
        """What is pinned for the next sampling instruction, if it is of this kind."""
        return frozen(self.pinned.get(f"{kind}#{len(self.trace.decisions)}"))

    def decide(self, wanted: Any, options: Sequence[Any], weights: Sequence[float] | None) -> Any:
        """The option nearest to `wanted`, or a draw if nothing is wanted. Recorded as the decision."""
        weights = [1.0] * len(options) if weights is None else weights
        try:
            weighted = len(weights) == len(options) > 0 and min(weights) >= 0 and 0 < sum(weights) < 1e300
        except (TypeError, OverflowError):
            weighted = False
        if not weighted:
            raise ScheduleError("it needs at least one option, and a weight for each, not all of them zero")
        if wanted is None:
            best = options[max(range(len(options)), key=weights.__getitem__)]
            wanted = best if self.greedy else self.rng.choices(options, weights)[0]
        elif wanted in options:
            wanted = options[options.index(wanted)]
        else:
            wanted = min(zip(options, weights), key=lambda pair: (distance(pair[0], wanted), -pair[1]))[0]
        self.record(decision=wanted, _offer=Choice(wanted, tuple(options), tuple(weights)))
        return wanted


def integer(value: object, what: str, low: int, high: int = 1 << 62) -> int:
    if not isinstance(value, int) or not low <= value <= high:
        bound = f"of at least {low}" if high == 1 << 62 else f"from {low} to {high}"
        raise ScheduleError(f"{what} must be a whole number {bound}, not {value!r:.40}")
    return int(value)


def primitive(
    name: str, inputs: str = "", attrs: str = "", pure: bool = False
) -> Callable[[Callable[Concatenate[Any, P], R]], Callable[Concatenate[State, P], R]]:
    """Declare `function(sch, ...)` as an instruction kind. `inputs` and `attrs` are names between spaces."""

    def declare(function: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[State, P], R]:
        kind = InstructionKind.register(name, function, tuple(inputs.split()), tuple(attrs.split()), pure)
        return method(kind)

    return declare


def method(kind: InstructionKind) -> Callable[..., Any]:
    @functools.wraps(kind.function)
    def call(sch: State, /, *args: Any, **kwargs: Any) -> Any:
        if kind.variadic:
            return sch.run(kind, {kind.inputs[-1]: args, **kwargs})
        arguments = dict(zip(kind.positional, args), **kwargs)
        if len(arguments) < len(args) + len(kwargs):
            raise TypeError(f"{kind.method} takes {', '.join(kind.positional) or 'no arguments'}, once each")
        return sch.run(kind, arguments)

    return call
