"""A CPython function, as LLVM text, that calls a kernel on dense NumPy arrays without running any Python.

It is compiled once and serves every kernel. Its `self` is the tuple `(table, fallback, fail, ...)`. Whatever
it does not recognise goes to `fallback` untouched, and `fail(status)` raises for a kernel that failed.
`table` is the bytes of these 64-bit words:

    the address of the record that `pool.INVOKE` takes,
    the address and length of a template for `args`, which holds the bound constants and the state,
    the numbers of parameters and of inputs,
    the addresses of `numpy.ndarray` and of the dtype uint8,
    and for each parameter: its slot in `args`, whether it is an output, the addresses of its scalar type
    and its dtype, its rank, the address of its shape, its bytes, and the array flags that it needs.
"""

from __future__ import annotations

from string import Template

from tilewright.codegen.llvm.invoke import INVOKE

CALL = "tilewright_call"
# Outputs of this size or more are aligned to a cache line, at the price of a second array object.
ALIGN_FROM_BYTES = 1024
PYTHON_SYMBOLS = (
    *("PyTuple_GetItem", "PyTuple_SetItem", "PyTuple_New", "PyBytes_AsString", "PyObject_Vectorcall"),
    *("PyLong_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "Py_DecRef"),
    "_Py_NoneStruct",
)
# Positions in NumPy's table of C functions, which is part of its stable ABI, as are the structs below.
NUMPY_SYMBOLS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400

_SHIM = """
%head = type { [$padding x i8], ptr }
; data, rank, shape, strides, base, dtype, flags
%array = type { %head, ptr, i32, ptr, ptr, ptr, ptr, i32 }
; scalar type, kind, code, byte order
%dtype = type { %head, ptr, i8, i8, i8 }
%param = type { i64, i64, ptr, ptr, i64, ptr, i64, i64 }
%table = type { ptr, ptr, i64, i64, i64, ptr, ptr }

@_Py_NoneStruct = external global i8
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyTuple_New(i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @PyArray_SetBaseObject(ptr, ptr)

; The data of an object that is exactly what the parameter needs, or null.
define internal ptr @data_of(ptr %object, ptr %param.at, ptr %ndarray) nounwind {
entry:
  %type.at = getelementptr %head, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %inspect, label %no
inspect:
  %param = load %param, ptr %param.at
  %fields.at = getelementptr %array, ptr %object, i64 0, i32 1
  %fields = load { ptr, i32, ptr, ptr, ptr, ptr, i32 }, ptr %fields.at
  %data = extractvalue { ptr, i32, ptr, ptr, ptr, ptr, i32 } %fields, 0
  %rank32 = extractvalue { ptr, i32, ptr, ptr, ptr, ptr, i32 } %fields, 1
  %shape = extractvalue { ptr, i32, ptr, ptr, ptr, ptr, i32 } %fields, 2
  %dtype = extractvalue { ptr, i32, ptr, ptr, ptr, ptr, i32 } %fields, 5
  %flags32 = extractvalue { ptr, i32, ptr, ptr, ptr, ptr, i32 } %fields, 6
  %scalar.at = getelementptr %dtype, ptr %dtype, i64 0, i32 1
  %scalar = load ptr, ptr %scalar.at
  %order.at = getelementptr %dtype, ptr %dtype, i64 0, i32 4
  %order = load i8, ptr %order.at
  %want.scalar = extractvalue %param %param, 2
  %want.rank = extractvalue %param %param, 4
  %want.shape = extractvalue %param %param, 5
  %want.flags = extractvalue %param %param, 7
  %rank = zext i32 %rank32 to i64
  %flags = zext i32 %flags32 to i64
  %have.flags = and i64 %flags, %want.flags
  %ok.scalar = icmp eq ptr %scalar, %want.scalar
  %ok.order = icmp ne i8 %order, $big_endian
  %ok.rank = icmp eq i64 %rank, %want.rank
  %ok.flags = icmp eq i64 %have.flags, %want.flags
  %ok.dtype = and i1 %ok.scalar, %ok.order
  %ok.layout = and i1 %ok.rank, %ok.flags
  %ok = and i1 %ok.dtype, %ok.layout
  br i1 %ok, label %next, label %no
next:
  %d = phi i64 [0, %inspect], [%d.next, %compare]
  %all = icmp eq i64 %d, %rank
  br i1 %all, label %yes, label %compare
compare:
  %extent.at = getelementptr i64, ptr %shape, i64 %d
  %want.at = getelementptr i64, ptr %want.shape, i64 %d
  %extent = load i64, ptr %extent.at
  %want = load i64, ptr %want.at
  %d.next = add i64 %d, 1
  %same = icmp eq i64 %extent, %want
  br i1 %same, label %next, label %no
yes:
  ret ptr %data
no:
  ret ptr null
}

; Whether parameter %i shares memory with an earlier one, where either is an output.
define internal i1 @overlaps(ptr %params, ptr %args, i64 %i, ptr %data) nounwind {
entry:
  %mine.at = getelementptr %param, ptr %params, i64 %i
  %mine = load %param, ptr %mine.at
  %my.output = extractvalue %param %mine, 1
  %my.bytes = extractvalue %param %mine, 6
  %end = getelementptr i8, ptr %data, i64 %my.bytes
  br label %next
next:
  %j = phi i64 [0, %entry], [%j.next, %compare]
  %more = icmp ne i64 %j, %i
  br i1 %more, label %compare, label %out
compare:
  %other.at = getelementptr %param, ptr %params, i64 %j
  %other = load %param, ptr %other.at
  %slot = extractvalue %param %other, 0
  %output = extractvalue %param %other, 1
  %bytes = extractvalue %param %other, 6
  %other.data.at = getelementptr ptr, ptr %args, i64 %slot
  %other.data = load ptr, ptr %other.data.at
  %other.end = getelementptr i8, ptr %other.data, i64 %bytes
  %outputs = or i64 %my.output, %output
  %written = icmp ne i64 %outputs, 0
  %below = icmp ult ptr %data, %other.end
  %above = icmp ult ptr %other.data, %end
  %meet = and i1 %below, %above
  %clash = and i1 %meet, %written
  %j.next = add i64 %j, 1
  br i1 %clash, label %out, label %next
out:
  ret i1 %more
}

; A new array for an output, or null with an exception set.
define internal ptr @allocate(ptr %param.at, ptr %ndarray, ptr %uint8) nounwind {
entry:
  %padded = alloca i64
  %param = load %param, ptr %param.at
  %dtype = extractvalue %param %param, 3
  %rank64 = extractvalue %param %param, 4
  %shape = extractvalue %param %param, 5
  %bytes = extractvalue %param %param, 6
  %rank = trunc i64 %rank64 to i32
  %small = icmp ult i64 %bytes, $align_from
  br i1 %small, label %plain, label %pad
plain:
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(
    ptr %ndarray, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr null, i32 0, ptr null)
  ret ptr %array
pad:
  %size = add i64 %bytes, 63
  store i64 %size, ptr %padded
  call void @Py_IncRef(ptr %uint8)
  %base = call ptr @PyArray_NewFromDescr(
    ptr %ndarray, ptr %uint8, i32 1, ptr %padded, ptr null, ptr null, i32 0, ptr null)
  %no.base = icmp eq ptr %base, null
  br i1 %no.base, label %fail, label %align
align:
  %raw.at = getelementptr %array, ptr %base, i64 0, i32 1
  %raw = load i64, ptr %raw.at
  %past = add i64 %raw, 63
  %aligned = and i64 %past, -64
  %data = inttoptr i64 %aligned to ptr
  call void @Py_IncRef(ptr %dtype)
  %view = call ptr @PyArray_NewFromDescr(
    ptr %ndarray, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr %data, i32 $writeable, ptr null)
  %no.view = icmp eq ptr %view, null
  br i1 %no.view, label %fail, label %own
own:
  call i32 @PyArray_SetBaseObject(ptr %view, ptr %base)
  ret ptr %view
fail:
  call void @Py_DecRef(ptr %base)
  ret ptr null
}

define ptr @$CALL(ptr %self, ptr %objects, i64 %given, ptr %keywords) nounwind {
entry:
  %boxed = alloca ptr
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table.at = call ptr @PyBytes_AsString(ptr %bytes)
  %table = load %table, ptr %table.at, align 1
  %params = getelementptr %table, ptr %table.at, i64 1
  %kernel = extractvalue %table %table, 0
  %template = extractvalue %table %table, 1
  %slots = extractvalue %table %table, 2
  %count = extractvalue %table %table, 3
  %inputs = extractvalue %table %table, 4
  %ndarray = extractvalue %table %table, 5
  %uint8 = extractvalue %table %table, 6
  %args = alloca ptr, i64 %slots
  %template.bytes = shl i64 %slots, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %args, ptr %template, i64 %template.bytes, i1 false)
  %every = icmp eq i64 %given, %count
  %only.inputs = icmp eq i64 %given, %inputs
  %positional = icmp eq ptr %keywords, null
  %complete = or i1 %every, %only.inputs
  %usual = and i1 %complete, %positional
  br i1 %usual, label %choose, label %fallback
choose:
  %outputs = sub i64 %count, %given
  %several = icmp ugt i64 %outputs, 1
  br i1 %several, label %tuple, label %next
tuple:
  %made = call ptr @PyTuple_New(i64 %outputs)
  %no.tuple = icmp eq ptr %made, null
  br i1 %no.tuple, label %raise, label %next
next:
  %i = phi i64 [0, %choose], [0, %tuple], [%i.next, %set]
  %used = phi i64 [0, %choose], [0, %tuple], [%used.next, %set]
  %result = phi ptr [null, %choose], [%made, %tuple], [%result.next, %set]
  %all = icmp eq i64 %i, %count
  br i1 %all, label %run, label %param
param:
  %param.at = getelementptr %param, ptr %params, i64 %i
  %slot = load i64, ptr %param.at
  %output.at = getelementptr %param, ptr %param.at, i64 0, i32 1
  %output = load i64, ptr %output.at
  %input = icmp eq i64 %output, 0
  %passed = or i1 %input, %every
  br i1 %passed, label %check, label %create
check:
  %object.at = getelementptr ptr, ptr %objects, i64 %used
  %object = load ptr, ptr %object.at
  %used.more = add i64 %used, 1
  %found = call ptr @data_of(ptr %object, ptr %param.at, ptr %ndarray)
  %odd = icmp eq ptr %found, null
  br i1 %odd, label %undo, label %apart
apart:
  %earlier = select i1 %every, i64 %i, i64 0
  %clash = call i1 @overlaps(ptr %params, ptr %args, i64 %earlier, ptr %found)
  br i1 %clash, label %undo, label %set
create:
  %array = call ptr @allocate(ptr %param.at, ptr %ndarray, ptr %uint8)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %discard, label %keep
keep:
  %fresh.at = getelementptr %array, ptr %array, i64 0, i32 1
  %fresh = load ptr, ptr %fresh.at
  br i1 %several, label %append, label %set
append:
  %position = sub i64 %i, %used
  call i32 @PyTuple_SetItem(ptr %result, i64 %position, ptr %array)
  br label %set
set:
  %data = phi ptr [%found, %apart], [%fresh, %keep], [%fresh, %append]
  %used.next = phi i64 [%used.more, %apart], [%used, %keep], [%used, %append]
  %result.next = phi ptr [%result, %apart], [%array, %keep], [%result, %append]
  %arg = getelementptr ptr, ptr %args, i64 %slot
  store ptr %data, ptr %arg
  %i.next = add i64 %i, 1
  br label %next
run:
  %end = getelementptr ptr, ptr %args, i64 %slots
  %state = getelementptr ptr, ptr %end, i64 -1
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @$INVOKE(ptr %kernel, ptr %args, ptr %state)
  call void @PyEval_RestoreThread(ptr %thread)
  %good = icmp eq i32 %status, 0
  br i1 %good, label %finish, label %fail
finish:
  br i1 %every, label %none, label %give
give:
  ret ptr %result
none:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
fail:
  %status64 = sext i32 %status to i64
  %number = call ptr @PyLong_FromLong(i64 %status64)
  store ptr %number, ptr %boxed
  %thrower = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  call ptr @PyObject_Vectorcall(ptr %thrower, ptr %boxed, i64 1, ptr null)
  call void @Py_DecRef(ptr %number)
  br label %discard
discard:
  call void @Py_DecRef(ptr %result)
  br label %raise
raise:
  ret ptr null
undo:
  call void @Py_DecRef(ptr %result)
  br label %fallback
fallback:
  %slow = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %answer = call ptr @PyObject_Vectorcall(ptr %slow, ptr %objects, i64 %given, ptr %keywords)
  ret ptr %answer
}
"""


def shim_text() -> str:
    """Defines CALL, for the running interpreter. It goes in one module with the pool."""
    return Template(_SHIM).substitute(
        CALL=CALL,
        INVOKE=INVOKE,
        padding=object.__basicsize__ - 8,
        big_endian=ord(">"),
        align_from=ALIGN_FROM_BYTES,
        writeable=WRITEABLE,
    )
