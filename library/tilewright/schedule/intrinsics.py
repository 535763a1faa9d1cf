"""Hardware instructions that do the work of a few loops, each defined by its scalar meaning."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.expr import Buffer, Cast, Expr, Load, Op, cast, const, op
from tilewright.ir.index import Var
from tilewright.ir.program import Block, Definition, Loop, LoopKind
from tilewright.schedule.edit import swap
from tilewright.schedule.instruction import BlockRV, LoopRV
from tilewright.schedule.legality import commit
from tilewright.schedule.state import State, primitive


@dataclass(frozen=True)
class Intrinsic:
    """Loops match if they have the extents and roles of `meaning`'s axes, and its value but for addresses.

    Tensorizing only marks the loops. Where the target or the layout does not allow the instruction, the
    back end computes the meaning, so the result is the same everywhere.
    """

    name: str
    meaning: Definition


INTRINSICS: dict[str, Intrinsic] = {}


def register_intrinsic(name: str, meaning: Definition) -> None:
    INTRINSICS[name] = Intrinsic(name, meaning)


def _dot(a: str, b: str, result: str, depth: int, lanes: int | None = None) -> Definition:
    """`C[lane] += A[k] * B[lane, k]`. Without `lanes`, it is for each lane of an enclosing vector loop."""
    k, spatial = Var("k", depth), (Var("lane", lanes),) if lanes else ()
    shape = tuple(axis.extent for axis in spatial)
    left = Load(Buffer("A", (depth,), a), (k.index,))
    right = Load(Buffer("B", (*shape, depth), b), tuple(axis.index for axis in (*spatial, k)))
    product = op("mul", cast(left, result), cast(right, result))
    return Definition(Buffer("C", shape, result), (*spatial, k), spatial, product, "add", const(0, result))


for _name, _meaning in {
    "dot4_u8i8": _dot("uint8", "int8", "int32", 4),
    "dot4_i8i8": _dot("int8", "int8", "int32", 4),
    "dot4_u8u8": _dot("uint8", "uint8", "int32", 4),
    "dot2_i16": _dot("int16", "int16", "int32", 2),
    "dot2_bf16": _dot("bfloat16", "bfloat16", "float32", 2),
    "dot_16x4_vnni": _dot("uint8", "int8", "int32", 4, 16),
    "dot_16x4_avx512": _dot("uint8", "int8", "int32", 4, 16),
    "dot_4x4_i8i8s32_sdot": _dot("int8", "int8", "int32", 4, 4),
}.items():
    register_intrinsic(_name, _meaning)


def same_form(a: Expr, b: Expr) -> bool:
    """Whether two values differ only in what they load, and in the order of factors."""
    if type(a) is not type(b) or a.dtype != b.dtype:
        return False
    if isinstance(a, Op) and isinstance(b, Op):
        orders = (b.args, b.args[::-1]) if a.name == "mul" else (b.args,)
        return a.name == b.name and any(all(map(same_form, a.args, args)) for args in orders)
    if isinstance(a, Cast) and isinstance(b, Cast):
        return same_form(a.value, b.value)
    return isinstance(a, Load) or a == b


@primitive("Tensorize", "block_or_loop", "tensor_intrin preserve_unit_iters")
def tensorize(
    sch: State, block_or_loop: BlockRV | LoopRV | str, tensor_intrin: str, preserve_unit_iters: bool = True
) -> None:
    """Do the work of this loop and those inside it, or of a block's innermost loops, with an intrinsic."""
    if tensor_intrin not in INTRINSICS:
        raise ScheduleError(unknown("intrinsic", tensor_intrin, INTRINSICS))
    meaning = INTRINSICS[tensor_intrin].meaning
    if isinstance(block_or_loop, LoopRV):
        path = sch.loop(block_or_loop)
    else:
        path = sch.func.paths[sch.block(block_or_loop).name]
        path = path[: max(1, len(path) - len(meaning.axes) + 1)]
    chain: list[Loop | Block] = list(path[-1:])
    while chain and isinstance(chain[-1], Loop) and len(chain[-1].body) == 1:
        chain.append(chain[-1].body[0])
    loops, block = [node for node in chain if isinstance(node, Loop)], chain[-1] if chain else None
    wanted = [(axis.extent, axis in meaning.reduce) for axis in meaning.axes]
    if not (
        isinstance(block, Block)
        and [(loop.extent, loop.var in block.reduce_loops) for loop in loops] == wanted
        and not block.reduce_loops & block.spatial_loops
        and block.definition.reducer == meaning.reducer
        and same_form(block.definition.value, meaning.value)
    ):
        shape = ", ".join(f"{'reduce' if reduces else 'spatial'} {extent}" for extent, reduces in wanted)
        types = " by ".join(load.dtype for load in meaning.loads)
        raise sch.refusal(
            f"{tensor_intrin} needs exactly the loops ({shape}) around one block that computes like it: "
            f"{types} into {meaning.buffer.dtype}",
            *chain,
        )
    node: Loop | Block = block
    for loop in reversed(loops):
        kind: LoopKind = "unroll" if loop.var in block.reduce_loops else "vectorized"
        node = Loop(loop.var, (node,), kind, None, {**loop.annotations, "tensorize": tensor_intrin})
    commit(sch, swap(sch.func, path[:-1], path[-1], node))
