from dataclasses import replace

import tilewright as tw
from tilewright.ir.key import workload_key
from tilewright.ir.module import VDevice
from tilewright.ir.program import Call
from tilewright.search.tasks import assemble, tasks_of, translated

LLVM = tw.Target("llvm")


def row_sums(source, result):
    x, k = tw.placeholder((8, 64), "float32", name=source), tw.reduce_axis(64, name="k")
    return tw.prim_func([x, tw.compute((8,), lambda i: tw.sum(x[i, k], axis=k), name=result)])


def caller(*callees):
    params = row_sums("x", "y").params
    return tw.PrimFunc(params, tuple(Call(name, params, params[1:]) for name in callees))


def test_calls_multiply_down_the_graph_and_only_what_runs_here_is_a_task():
    placed = replace(row_sums("e", "f"), attrs={"vdevice": VDevice("llvm:threads=1000")})
    functions = {"main": caller("layer", "layer", "twin", "placed"), "layer": caller("sum", "sum", "sum")}
    functions |= {"sum": row_sums("a", "b"), "twin": row_sums("c", "d"), "placed": placed}
    module = tw.IRModule(functions | {"unused": tw.ops.matmul(m=2, n=2, k=2)})
    assert [(task.names, task.calls) for task in tasks_of(module, LLVM)] == [(("sum", "twin"), 7)]


def test_a_trace_that_looks_up_blocks_it_made_fits_other_names():
    like, twin = row_sums("a", "b"), row_sums("c", "d")
    sch = tw.Schedule(like)
    partial = sch.rfactor(sch.split(sch.get_loops("b")[1], [4, None])[0], 0)
    sch.unroll(sch.get_loops(sch.get_block(partial.name))[-1])
    assert workload_key(translated(sch.trace, like, twin).apply(tw.Schedule(twin)).func) == workload_key(
        sch.func
    )
    whole = assemble(tw.IRModule({"main": caller("twin"), "twin": twin}), LLVM, {"twin": (like, sch.trace)})
    assert workload_key(whole.mod["twin"]) == workload_key(sch.func)
