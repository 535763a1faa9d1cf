"""Small kernels written directly in LLVM text, for testing the runtime apart from the compiler."""

from tilewright.codegen.binary import Binary, Param
from tilewright.codegen.llvm.machine import compile_text
from tilewright.target import Target


def loop_kernel(params, count, body, *, target="llvm", threads=1, before="", prepare=None, **sizes):
    """A kernel that runs `before`, then launches `body` for each `%i` in `range(count)`.

    Both see each parameter's data under its name, and `%state` and `%scratch`. `body` also has `%thread`.
    `prepare` is such a body too.
    """
    names = [p.name for p in params] + ["state"]
    pointers = "".join(
        f"  %{name}.at = getelementptr ptr, ptr %args, i64 {i}\n  %{name} = load ptr, ptr %{name}.at\n"
        for i, name in enumerate(names)
    )

    def function(symbol, body, before):
        return f"""
define internal void @{symbol}.task(ptr %context, i64 %begin, i64 %end, i64 %thread) {{
entry:
  %both = load [2 x ptr], ptr %context
  %args = extractvalue [2 x ptr] %both, 0
  %scratch = extractvalue [2 x ptr] %both, 1
{pointers}  br label %loop
loop:
  %i = phi i64 [%begin, %entry], [%i.next, %latch]
  {body}
  br label %latch
latch:
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i.next, %end
  br i1 %more, label %loop, label %out
out:
  ret void
}}
define i32 @{symbol}(ptr %args, ptr %scratch, ptr %launch) {{
entry:
  %context = alloca [2 x ptr]
{pointers}  {before}
  %second = getelementptr ptr, ptr %context, i64 1
  store ptr %args, ptr %context
  store ptr %scratch, ptr %second
  call void %launch(ptr @{symbol}.task, ptr %context, i64 {count}, i64 {threads})
  ret i32 0
}}
"""

    source = function("kernel", body, before) + (function("kernel_prepare", prepare, "") if prepare else "")
    resolved = Target.parse(target).resolved()
    code = compile_text(source, resolved.cpu)
    return Binary(str(resolved), tuple(params), "kernel", code, source, threads, **sizes)


def load(value, array, at="%i", kind="float"):
    return (
        f"%{value}.p = getelementptr {kind}, ptr %{array}, i64 {at}\n%{value} = load {kind}, ptr %{value}.p\n"
    )


def store(value, array, at="%i", kind="float"):
    address = f"%{value}.{array}.p"
    return f"{address} = getelementptr {kind}, ptr %{array}, i64 {at}\nstore {kind} %{value}, ptr {address}\n"


ADD = load("a", "A") + load("b", "B") + "%c = fadd float %a, %b\n" + store("c", "C")


def add_params(shape, constant=False):
    return [
        Param("A", shape, "float32", False),
        Param("B", shape, "float32", False, constant),
        Param("C", shape, "float32", True),
    ]


def add(rows=3, columns=4, **options):
    """C = A + B."""
    return loop_kernel(add_params((rows, columns)), rows * columns, ADD, **options)


def add_twice(size=64, **options):
    """C = A + 2 B, where B is constant. The state holds 2 B, and the sum passes through scratch."""
    prepare = load("b", "B") + "%d = fadd float %b, %b\n" + store("d", "state")
    body = load("a", "A") + load("d", "state") + "%s = fadd float %a, %d\n" + store("s", "scratch")
    body += "fence seq_cst\n" + load("c", "scratch") + store("c", "C")
    sizes = {"scratch_bytes": 4 * size, "state_bytes": 4 * size}
    return loop_kernel(add_params((size,), True), size, body, prepare=prepare, **sizes, **options)
