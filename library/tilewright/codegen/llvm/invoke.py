"""The routine that gives a kernel its scratch and calls it, as LLVM text."""

from __future__ import annotations

from string import Template

from tilewright.codegen.llvm.pool import LAUNCH, PREFIX
from tilewright.target.cpu import Cpu

INVOKE = f"{PREFIX}_invoke"
OUT_OF_MEMORY = 2

_INVOKE = """
declare i32 @posix_memalign(ptr, $size, $size)
declare void @free(ptr)

; Call a kernel. %kernel is { entry, prepare or null, bytes to allocate, offset of the state, spare block }.
; A call takes the spare block and puts it back, so only calls that overlap in time allocate. With a
; `prepare`, the state lives in that block too: its address goes to %state, and it is filled first.
define $linkage i32 @$INVOKE(ptr %kernel, ptr %args, ptr %state) nounwind {
entry:
  %fresh = alloca ptr
  %fields = load { ptr, ptr, $size, $size }, ptr %kernel
  %run = extractvalue { ptr, ptr, $size, $size } %fields, 0
  %prepare = extractvalue { ptr, ptr, $size, $size } %fields, 1
  %bytes = extractvalue { ptr, ptr, $size, $size } %fields, 2
  %offset = extractvalue { ptr, ptr, $size, $size } %fields, 3
  %spare.at = getelementptr $size, ptr %kernel, $size 4
  %none = icmp eq $size %bytes, 0
  br i1 %none, label %bare, label %take
bare:
  %bare.status = call i32 %run(ptr %args, ptr null, ptr @$LAUNCH)
  ret i32 %bare.status
take:
  %spare = atomicrmw xchg ptr %spare.at, ptr null acquire
  %missing = icmp eq ptr %spare, null
  br i1 %missing, label %allocate, label %ready
allocate:
  %large = icmp uge $size %bytes, 4194304
  %alignment = select i1 %large, $size 2097152, $size 64
  %error = call i32 @posix_memalign(ptr %fresh, $size %alignment, $size %bytes)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %allocated
refuse:
  ret i32 $out_of_memory
allocated:
  %new = load ptr, ptr %fresh
  $huge_pages
  br label %ready
ready:
  %block = phi ptr [%spare, %take], [%new, %allocated]
  %prepared = icmp eq ptr %prepare, null
  br i1 %prepared, label %compute, label %fill
fill:
  %own.state = getelementptr i8, ptr %block, $size %offset
  store ptr %own.state, ptr %state
  %fill.status = call i32 %prepare(ptr %args, ptr %block, ptr @$LAUNCH)
  br label %compute
compute:
  %early = phi i32 [0, %ready], [%fill.status, %fill]
  %late = call i32 %run(ptr %args, ptr %block, ptr @$LAUNCH)
  %other = atomicrmw xchg ptr %spare.at, ptr %block acq_rel
  call void @free(ptr %other)
  %status = or i32 %early, %late
  ret i32 %status
}
"""
_HUGE_PAGES = """%advised = select i1 %large, i64 %bytes, i64 0
  call i32 @madvise(ptr %new, i64 %advised, i32 14)"""


def invoke_text(cpu: Cpu, standalone: bool = False) -> str:
    """Defines INVOKE, beside a pool. A `standalone` one is weak, so that all copies in a program are one."""
    advises = "linux" in cpu.triple and cpu.arch != "hexagon"
    return "declare i32 @madvise(ptr, i64, i32)\n" * advises + Template(_INVOKE).substitute(
        INVOKE=INVOKE,
        LAUNCH=LAUNCH,
        linkage="weak" if standalone else "",
        out_of_memory=OUT_OF_MEMORY,
        huge_pages=_HUGE_PAGES * advises,
        size=size_type(cpu),
    )


def block_layout(scratch_bytes: int, state_bytes: int) -> tuple[int, int]:
    """For INVOKE: the bytes to allocate for a call that needs this much of each, and the state's offset."""
    offset = -(-scratch_bytes // 64) * 64 if state_bytes else scratch_bytes
    return offset + state_bytes, offset


def size_type(cpu: Cpu) -> str:
    return "i32" if cpu.arch == "hexagon" else "i64"
