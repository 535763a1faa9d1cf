"""The freestanding program that runs a kernel under an emulator, as LLVM text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.codegen.binary import Binary
from tilewright.codegen.llvm.arithmetic import held_as
from tilewright.codegen.llvm.invoke import size_type
from tilewright.target.cpu import Cpu

PAGE = 1 << 16
REQUEST_BYTES = 32  # the function's number and three arguments, in 8 bytes each
_CALLS = {"openat": 56, "read": 63, "write": 64, "exit": 94, "mmap": 222, "mprotect": 226}
# llvmlite has no assembler for other machines, so a system call is spelt in words: move its number to a
# register (the number goes in at bit 5), trap, and return.
ARCHITECTURES = {
    "aarch64": (0xD2800008, 0xD4000001, 0xD65F03C0),
    "hexagon": (0x7800C006, 0x5400C004, 0x529FC000),
}


class Layout(NamedTuple):
    """A file of `size` bytes: where each run's buffers lie, and the pages between them."""

    size: int
    runs: tuple[list[slice], list[slice]]
    fences: list[int]


def layout(sizes: Sequence[int]) -> Layout:
    """In the first run each buffer ends at a fence, and in the second it starts at one."""
    runs: tuple[list[slice], list[slice]] = [], []
    fences = [0]
    for size in sizes:
        start = fences[-1] + PAGE
        fences.append(end := start + -(-2 * size // PAGE) * PAGE + PAGE)
        runs[0].append(slice(end - size, end))
        runs[1].append(slice(start, start + size))
    return Layout(fences[-1] + PAGE, runs, fences)


def text(binary: Binary, cpu: Cpu, memory: Layout, borrowed: Mapping[str, str]) -> str:
    """It exits with the kernel's status. `borrowed` has the dtype of each function that it asks for."""
    word, (move, *rest) = size_type(cpu), ARCHITECTURES[cpu.arch]
    symbols = [f"{binary.symbol}_prepare"] * (binary.state_bytes > 0) + [binary.symbol]
    parts = [f"declare i32 @{symbol}(ptr, ptr, ptr)" for symbol in symbols]
    for name, number in _CALLS.items():
        words = ", ".join(f"i32 {w}" for w in (move | number << 5, *rest))
        parts.append(f'@sys.{name} = internal constant [3 x i32] [{words}], section ".text.{name}", align 16')

    def system(name: str, *args: object) -> str:
        listed = ", ".join(str(a) if " " in str(a) else f"{word} {a}" for a in args)
        return f"call {'ptr' if name == 'mmap' else word} @sys.{name}({listed})"

    lines = [
        f"%file = {system('openat', -100, 'ptr @path', 2)}",
        f"%memory = {system('mmap', 0, memory.size, 3, 1, '%file', 0)}",
    ]
    for fence in memory.fences:
        lines.append(f"%fence{fence} = getelementptr i8, ptr %memory, {word} {fence}")
        lines.append(system("mprotect", f"ptr %fence{fence}", PAGE, 0))
    status = "0"
    for r, areas in enumerate(memory.runs):
        lines.append(f"%args{r} = alloca [{len(areas)} x ptr]")
        for n, area in enumerate(areas):
            lines.append(f"%area{r}.{n} = getelementptr i8, ptr %memory, {word} {area.start}")
            lines.append(f"%slot{r}.{n} = getelementptr ptr, ptr %args{r}, i32 {n}")
            lines.append(f"store ptr %area{r}.{n}, ptr %slot{r}.{n}")
        for symbol in symbols:
            arguments = f"ptr %args{r}, ptr %area{r}.{len(areas) - 1}, ptr @launch"
            lines.append(f"%{symbol}.{r} = call i32 @{symbol}({arguments})")
            lines.append(f"%{symbol}.{r}.any = or i32 %{symbol}.{r}, {status}")
            status = f"%{symbol}.{r}.any"
    lines += [system("exit", f"i32 {status}"), "unreachable"]
    parts.append("define void @_start() nounwind {\n  " + "\n  ".join(lines) + "\n}")
    for number, (name, dtype) in enumerate(borrowed.items()):
        scalar = held_as(dtype)
        lines = ["%cell0 = alloca [4 x i64]", f"store i32 {number}, ptr %cell0"]
        for n in (1, 2, 3):
            lines += [
                f"%cell{n} = getelementptr i64, ptr %cell0, i32 {n}",
                f"store {scalar} %x{n}, ptr %cell{n}",
            ]
        lines += [system("write", 1, "ptr %cell0", REQUEST_BYTES), system("read", 0, "ptr %cell0", 8)]
        lines += [f"%result = load {scalar}, ptr %cell0", f"ret {scalar} %result"]
        header = f"define {scalar} @{name}({scalar} %x1, {scalar} %x2, {scalar} %x3) nounwind"
        parts.append(header + " {\n  " + "\n  ".join(lines) + "\n}")
    return "\n".join([*parts, _COMMON])


# Tasks run one at a time, last first, as each thread in turn.
_COMMON = r"""
@path = internal constant [7 x i8] c"memory\00"
define internal void @launch(ptr %task, ptr %context, i64 %count, i64 %threads) nounwind {
entry:
  br label %test
test:
  %end = phi i64 [%count, %entry], [%begin, %run]
  %thread = phi i64 [0, %entry], [%next, %run]
  %more = icmp sgt i64 %end, 0
  br i1 %more, label %run, label %out
run:
  %begin = sub i64 %end, 1
  call void %task(ptr %context, i64 %begin, i64 %end, i64 %thread)
  %after = add i64 %thread, 1
  %wraps = icmp eq i64 %after, %threads
  %next = select i1 %wraps, i64 0, i64 %after
  br label %test
out:
  ret void
}
"""


_FLOATS = "<32 x float>"
_OPERATION = re.compile(
    rf"^  (%\w+) = (?:(f(?:add|sub|mul|neg|cmp)[a-z ]*) {_FLOATS} (.*)"
    rf"|call {_FLOATS} @llvm\.(\w+)\.v32f32\((.*)\))$",
    re.MULTILINE,
)
_LANE_BY_LANE = """
define internal <32 x i32> @{name}({parameters}) nounwind {{
entry:
  %cells = alloca [3 x <32 x i32>], align 128
  {stores}
  br label %lane
lane:
  %n = phi i32 [0, %entry], [%next, %lane]
  {loads}
  %y = {operation}
  %bits = {conversion} %y to i32
  store i32 %bits, ptr %at0
  %next = add i32 %n, 1
  %more = icmp ne i32 %next, 32
  br i1 %more, label %lane, label %out
out:
  %result = load <32 x i32>, ptr %cells
  ret <32 x i32> %result
}}
"""


def without_float_vectors(source: str) -> str:
    """A Hexagon kernel for qemu, which has no HVX floats: they are words, and each operation is a loop."""
    helpers: dict[str, str] = {}

    def call(match: re.Match[str]) -> str:
        operands = (match[3] or match[5]).replace(f"{_FLOATS} ", "").split(", ")
        name, places = "lanes." + (match[2] or match[4]).replace(" ", "."), range(len(operands))
        scalars, compares = [f"%x{n}" for n in places], "fcmp" in name
        helpers[name] = _LANE_BY_LANE.format(
            name=name,
            parameters=", ".join(f"<32 x i32> %v{n}" for n in places),
            stores="\n".join(
                f"%cell{n} = getelementptr <32 x i32>, ptr %cells, i32 {n}\n"
                f"store <32 x i32> %v{n}, ptr %cell{n}"
                for n in places
            ),
            loads="\n".join(
                f"%at{n} = getelementptr i32, ptr %cell{n}, i32 %n\n%x{n} = load float, ptr %at{n}"
                for n in places
            ),
            operation=f"{match[2]} float {', '.join(scalars)}"
            if match[2]
            else f"call float @llvm.{match[4]}.f32({', '.join(f'float {x}' for x in scalars)})",
            conversion="zext i1" if compares else "bitcast float",
        )
        text = f"call <32 x i32> @{name}({', '.join(f'<32 x i32> {operand}' for operand in operands)})"
        if compares:
            return f"{match[1]}.b = {text}\n{match[1]} = icmp ne <32 x i32> {match[1]}.b, zeroinitializer"
        return f"{match[1]} = {text}"

    source = re.sub(r"^declare .*x float>.*", "", _OPERATION.sub(call, source), flags=re.MULTILINE)
    source = re.sub(r"splat \(float (\w+)\)", r"splat (i32 bitcast (float \1 to i32))", source)
    source = re.sub(
        r"(%\w+) = (insertelement <\d+ x float> .*), float (\S+),",
        r"\1.b = bitcast float \3 to i32\n\1 = \2, i32 \1.b,",
        source,
    )
    source = re.sub(
        r"(%\w+) = (extractelement <\d+ x float> .*)", r"\1.b = \2\n\1 = bitcast i32 \1.b to float", source
    )
    return source.replace(" x float>", " x i32>") + "".join(helpers.values())
