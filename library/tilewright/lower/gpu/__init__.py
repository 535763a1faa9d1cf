"""Lowering for GPUs: each top-level nest becomes a kernel. What cannot be shown free of races is refused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.errors import BuildError
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Var
from tilewright.ir.module import unplaced
from tilewright.ir.program import Block, Call, Loop, PrimFunc, leaves
from tilewright.lower import lower
from tilewright.lower.allocation import places
from tilewright.lower.flat import Allocate
from tilewright.lower.gpu import all_reduce, fragments, ownership, textures, threads
from tilewright.lower.gpu.statements import Kernel
from tilewright.schedule.tensor_cores import FIRST_CAPABILITY
from tilewright.target.gpu import Gpu

STAGES = "software_pipeline_stage"
UNROLL = "pragma_auto_unroll_max_step"
MAX_LANES, MAX_STAGES, MAX_VIRTUAL_THREADS = 16, 8, 256
MAX_PRIVATE_BYTES = 1 << 21  # for a whole block: on a CPU device, that is one stack
_MAX_AUTO_UNROLL = {"gpu": 1024, "cpu": 32}
_MAX_GRID = (1 << 31) - 1, 65535, 65535


@dataclass(frozen=True)
class GpuFunc:
    """`origins` maps the kernels' global buffers to the program's; `images` has those that are textures."""

    kernels: tuple[Kernel, ...]
    origins: Mapping[Buffer, Buffer]
    images: Mapping[Buffer, textures.Image]


def between_calls(func: PrimFunc) -> Iterator[Call | PrimFunc]:
    """The calls, and each run of nests between them as a function of what it shares with the rest."""
    for calls, group in itertools.groupby(func.body, lambda node: isinstance(node, Call)):
        nodes = tuple(group)
        if calls:
            yield from (node for node in nodes if isinstance(node, Call))
            continue
        inside = {leaf: (*leaf.reads, *leaf.writes) for leaf, _ in leaves(nodes)}
        others = (b for leaf, _ in func.leaves if leaf not in inside for b in (*leaf.reads, *leaf.writes))
        seen, used = {*func.params, *others}, dict.fromkeys(itertools.chain(*inside.values()))
        yield replace(unplaced(func), params=tuple(b for b in used if b in seen), body=nodes)


def lower_gpu(func: PrimFunc, gpu: Gpu, scope: str = "global") -> GpuFunc:
    """The kernels of a function without calls. The parameters that `scope` can hold are kept in it."""
    scopes = {buffer: storage.scope for buffer, storage in func.storage.items()}
    nests = [node for node in func.body if not isinstance(node, Call)]
    func = replace(func, body=tuple(_settled(node, 0, _MAX_AUTO_UNROLL[gpu.type]) for node in nests))
    for node in func.body:
        ownership.check_grid(path for _, path in leaves((node,)))
    func, starts = fragments.with_fragments(func) if gpu.capability >= FIRST_CAPABILITY else (func, {})
    func, partials = all_reduce.with_partials(func)
    homes = places(func)
    memory = ownership.memories(func, homes, partials, starts)
    for name, block in func.blocks.items():
        ownership.check_writes(block, func.paths[name], homes[block.buffer], memory[block.buffer])
    alone = {b for b in func.written if memory[b] == "global" and ownership.one_thread_each(func, b)}
    flat = lower(ownership.without_idle_guards(func, homes, memory))
    origins = flat.origins
    facts = threads.Facts(
        memory={b: memory[origin] for b, origin in origins.items()},
        uncontested={b for b, origin in origins.items() if origin in alone},
        partials={b: partials[origin] for b, origin in origins.items() if origin in partials},
        fragments={b: starts[origin] for b, origin in origins.items() if origin in starts},
        stages=_stages(func),
        shuffles=gpu.api == "cuda",
    )
    kernels = tuple(threads.kernel((s,), facts) for s in flat.body if s.body or not isinstance(s, Allocate))
    for kernel in kernels:
        _check_limits(kernel, gpu)
    images = {}
    for buffer, origin in origins.items():
        asked = scopes.get(origin, "global")
        wanted = scope if asked == "global" and origin in func.params else asked
        if wanted not in textures.SCOPES or memory[origin] != "global" or gpu.api == "cuda":
            continue
        layout = homes[origin].storage.layout
        shaped = replace(origin, shape=tuple(e.hi + 1 for e in layout.indices)) if layout else origin
        image = textures.image_of(shaped, wanted, gpu) if shaped.size == buffer.size else None
        if image and all(textures.writes_texels(kernel, buffer) for kernel in kernels):
            images[buffer] = image
        elif wanted == asked:
            raise BuildError(
                f"{origin.name} cannot be in {wanted}: a texture is float32 or float16 with a last "
                f"dimension of 4, at most {gpu.image} texels a side and {gpu.layers} layers, and is written "
                f"under a vector loop over that dimension by a nest that does not read it"
            )
    if not gpu.fp64 and any(
        e.dtype == "float64" for b in func.blocks.values() for e in b.definition.value.walk()
    ):
        raise BuildError(f"this device ({gpu.arch}) has no float64")
    return GpuFunc(kernels, origins, images)


def _settled(node: Loop | Block, auto: object, most: int) -> Loop | Block:
    """Loop kinds as a GPU runs them. A loop that cannot run as asked runs in order, which means the same."""
    if isinstance(node, Block):
        return node
    auto = node.annotations.get(UNROLL, auto)
    body = tuple(_settled(child, auto, most) for child in node.body)
    if "tensorize" in node.annotations:  # without the instruction, its meaning is too long to unroll
        return replace(node, body=body, kind=node.kind if node.thread else "serial")
    kind = "serial" if node.extent == 1 or node.kind == "parallel" else node.kind
    if kind == "vectorized" and (node.extent > MAX_LANES or len(body) > 1 or isinstance(body[0], Loop)):
        kind = "unroll" if node.extent <= MAX_LANES else "serial"
    if kind == "serial" and node.extent > 1 and isinstance(auto, int):
        inner = ([l for l in path if not l.thread and l.extent > 1] for _, path in leaves(body))
        steps = sum(math.prod(math.inf if l.kind == "serial" else l.extent for l in path) for path in inner)
        kind = "unroll" if steps * node.extent <= min(auto, most) else kind
    virtual = (ownership.bound(path, "vthread") for _, path in leaves((node,)))
    if (node.thread or "").startswith("vthread") and any(
        math.prod(loop.extent for loop in loops) > MAX_VIRTUAL_THREADS for loops in virtual
    ):
        raise BuildError(f"{node.var} makes over {MAX_VIRTUAL_THREADS} virtual threads")
    return Loop(node.var, body, kind, node.thread if kind == "thread" else None, node.annotations)


def _stages(func: PrimFunc) -> dict[Var, int]:
    """As in TVM, the annotation lists a stage for each part of a loop's body. Only the last one matters."""
    notes = ((loop.var, loop.annotations.get(STAGES)) for path in func.paths.values() for loop in path)
    return {
        var: min(MAX_STAGES, 1 + max((n for n in note if isinstance(n, int)), default=0))
        for var, note in notes
        if isinstance(note, tuple | list)
    }


def _check_limits(kernel: Kernel, gpu: Gpu) -> None:
    count = math.prod(kernel.block)
    for what, used, limit in (
        ("threads in a block", count, gpu.threads),
        ("threads along z", kernel.block[2], 64),
        ("bytes of shared memory", kernel.shared_bytes, gpu.shared),
        ("bytes of local memory in a thread", kernel.private_bytes, MAX_PRIVATE_BYTES // max(count, 8)),
        *((f"blocks along {axis}", used, limit) for axis, used, limit in zip("xyz", kernel.grid, _MAX_GRID)),
    ):
        if used > limit:
            raise BuildError(f"a kernel needs {used} {what}, and {gpu.arch} allows {limit}")
