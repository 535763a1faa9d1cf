import contextlib
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from handwritten import add, add_twice, load, loop_kernel, store
from tilewright.codegen.binary import Param
from tilewright.runtime import jit
from tilewright.runtime.kernel import Kernel

A, B = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


@pytest.fixture(scope="module")
def kernel():
    return Kernel(add())


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


VIEWS = {
    "dense": np.copy,
    "transposed": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": unaligned,
    "byte-swapped": lambda a: a.astype(">f4"),
    "subclass": lambda a: a.copy().view(np.recarray),
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_serves_as_input_or_output(kernel, view):
    assert np.array_equal(kernel(view(A), B), A + B)
    out = view(np.zeros_like(A))
    assert kernel(A, view(B), out) is None
    assert np.array_equal(out, A + B)


def test_other_things_that_hold_arrays(kernel):
    out = np.zeros_like(A)
    kernel(OnlyDLPack(A), np.broadcast_to(B[0], B.shape), OnlyDLPack(out))
    assert np.array_equal(out, A + B[0])
    kernel(A.tolist(), memoryview(B), memoryview(out))
    assert np.array_equal(out, A + B)


def test_arguments_by_name(kernel):
    out = np.zeros_like(A)
    kernel(A, C=out, B=B)
    assert np.array_equal(out, A + B) and np.array_equal(kernel(B=B, A=A), out)
    assert np.array_equal(Kernel(kernel.binary, named_outputs=True)(A, B)["C"], out)


def test_arrays_may_interleave_and_inputs_may_be_the_same(kernel):
    both = np.repeat(A, 2, axis=1)
    kernel(both[:, ::2], both[:, ::2], both[:, 1::2])
    assert np.array_equal(both[:, 1::2], 2 * A)
    assert np.array_equal(kernel(A, A), 2 * A)


FLAT = np.zeros(23, np.float32)
REFUSALS = [
    ((A, B.T), {}, r"'B' must have shape \(3, 4\), not \(4, 3\)"),
    ((A, B.ravel()), {}, "'B' must have shape"),
    ((A.astype(float), B), {}, "'A' must be an array of float32, not float64"),
    ((A.view(np.int32), B), {}, "'A' must be an array of float32, not int32"),
    ((None, B), {}, "'A' must be an array of float32, not NoneType"),
    (([[1], [2, 3]], B), {}, "'A' cannot use this list"),
    ((A, B, A.tolist()), {}, "'C' cannot use this list"),
    ((A, B, A), {}, "'C' overlaps 'A'"),
    ((A, FLAT[11:].reshape(3, 4), FLAT[:12].reshape(3, 4)), {}, "'C' overlaps 'B'"),
    ((A, B, np.broadcast_to(A.copy(), A.shape)), {}, "'C' is an output, but the array is read-only"),
    ((A, B, np.ndarray((3, 4), np.float32, FLAT, 0, (8, 4))), {}, "'C' is an output, but its elements share"),
    ((A,), {}, "'B' is missing"),
    ((A, B, A, B), {}, "4 arguments are too many"),
    ((A,), {"A": A}, "'A' is given twice"),
    ((A,), {"C": A}, "'B' is missing"),
    ((A,), {"self": B}, "unknown parameter 'self'"),
]


@pytest.mark.parametrize("args, named, message", REFUSALS, ids=[case[-1] for case in REFUSALS])
def test_a_bad_argument_is_named(kernel, args, named, message):
    with pytest.raises(tw.TilewrightError, match=message):
        kernel(*args, **named)


def test_several_outputs_among_the_inputs():
    params = [Param(n, (2000,), "bfloat16", n != "X") for n in "PXQ"] + [Param("S", (), "int64", False)]
    body = load("x", "X", kind="i16") + store("x", "P", kind="i16")
    body += "%n = xor i16 %x, 32768\n" + store("n", "Q", kind="i16")
    kernel = Kernel(loop_kernel(params, 2000, body))
    x = np.arange(2000).astype(ml_dtypes.bfloat16)
    for scalar in (np.array(1), np.array(1, np.longlong), np.int64(1), 1):
        same, negated = kernel(x, scalar)
        assert same.dtype == x.dtype and np.array_equal(same, x) and np.array_equal(negated, -x)
        assert same.ctypes.data % 64 == negated.ctypes.data % 64 == 0 and same.flags.writeable
    with pytest.raises(TypeError, match="'S' must be an array of int64, not float64"):
        kernel(x, 1.5)
    with pytest.raises(ValueError, match="'P' overlaps 'Q'"):
        kernel(same, x, same, 1)


def test_a_failed_lookup_raises_index_error():
    with pytest.raises(IndexError, match="out of range"):
        Kernel(add(before="ret i32 1\nunreached:"))(A, B)


def test_scratch_that_cannot_be_had_raises_memory_error():
    with pytest.raises(MemoryError):
        Kernel(add(scratch_bytes=1 << 60))(A, B)


def test_calls_leak_no_references(kernel):
    failing, out = Kernel(add(before="ret i32 1\nunreached:")), np.empty_like(A)
    counts = []
    for _ in range(2):
        for _ in range(200):
            kernel(A, B), kernel(A, B, out), kernel(A, B=B), kernel(A[::-1], B)
            with contextlib.suppress(IndexError):
                failing(A, B)
        gc.collect()
        counts.append(
            [*map(sys.getrefcount, (A, B, out, A.dtype, np.dtype("uint8"))), sys.getallocatedblocks()]
        )
    assert np.abs(np.subtract(*counts)).max() < 100
    result = weakref.ref(kernel(A, B))
    assert result() is None


def test_constants_are_prepared_on_each_call_until_they_are_bound():
    kernel, x, w = Kernel(add_twice(), "tuned"), np.arange(64, dtype="f"), np.ones(64, "f")
    assert np.array_equal(kernel(x, w), x + 2) and np.array_equal(kernel(x, 2 * w), x + 4)
    assert np.array_equal(kernel.bind(A=x)(w), x + 2)
    bound = kernel.bind(B=w)
    w[:] = 9
    del kernel
    assert [p.name for p in bound.params] == ["A", "C"] and bound.origin == "tuned"
    for copy in (bound, pickle.loads(pickle.dumps(bound))):
        assert np.array_equal(copy(x), x + 2)
    assert np.array_equal(bound.bind(A=x)(), x + 2)
    with pytest.raises(tw.TilewrightError, match="unknown input 'C'"):
        bound.bind(C=x)


def test_threads_get_their_own_scratch():
    kernel = Kernel(add_twice(4096, threads=2))

    def work(value):
        x = np.full(4096, value, "f")
        return all((kernel(x, x) == 3 * value).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_the_gil_is_released():
    before = """store volatile i32 1, ptr %out
        br label %poll
    poll:
        %seen = load volatile i32, ptr %flag
        %unset = icmp eq i32 %seen, 0
        br i1 %unset, label %poll, label %go
    go:""".replace("%out", "%began")
    params = [Param("flag", (1,), "int32", False), Param("began", (1,), "int32", True)]
    flag, began = np.zeros((2, 1), np.int32)
    thread = threading.Thread(target=Kernel(loop_kernel(params, 0, "", before=before)), args=(flag, began))
    thread.start()
    while not began[0]:
        pass
    assert thread.is_alive()
    flag[0] = 1
    thread.join()


def test_code_is_unloaded_with_the_kernel_and_outlives_its_jit(kernel, monkeypatch):
    unloaded, unload = [], jit._unload
    monkeypatch.setattr(jit, "_unload", lambda *args: unloaded.append(unload(*args)))
    for count in range(1, 300):
        assert np.array_equal(Kernel(kernel.binary)(A, B), A + B)
        assert len(unloaded) == count
    assert np.array_equal(kernel(A, B), A + B)


def test_code_for_another_cpu_loads_and_says_why_it_cannot_run():
    other = "x86_64" if tw.Target.parse("llvm").cpu.arch == "aarch64" else "aarch64"
    kernel = Kernel(add(target=f"llvm:triple={other}-linux-gnu"))
    assert "fadd" in kernel.source
    with pytest.raises(tw.TargetError, match=f"this CPU .* not {other}"):
        kernel(A, B)


def test_code_that_does_not_link_is_a_build_error(kernel):
    with pytest.raises(tw.BuildError, match="cannot be loaded"):
        Kernel(replace(kernel.binary, symbol="absent"))
