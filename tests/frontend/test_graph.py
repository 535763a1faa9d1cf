"""Whatever the graph, layout and fusion keep its meaning."""

import math
import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend import arrays, nn
from tilewright.frontend.graph.assemble import assemble
from tilewright.frontend.tensor import upstream
from tilewright.ir.bounds import unproved


def random_graph(seed):
    """Inputs, outputs, and the values of the constants."""
    r, rng, values = random.Random(seed), np.random.default_rng(seed), {}

    def weight(*shape, data=None):
        data = rng.standard_normal(shape) if data is None else data
        tensor = tw.placeholder(shape, data.dtype, "w", constant=True)
        values[tensor.buffer] = data
        return tensor

    def reshape(x):
        shape, rest = [], x.buffer.size
        for _ in range(r.randint(1, 3)):
            shape.append(r.choice([d for d in range(1, min(rest, 12) + 1) if rest % d == 0]))
            rest //= shape[-1]
        return arrays.reshape(x, r.sample([*shape, rest], len(shape) + 1))

    def partner(x):
        alike = [t for t in pool if t.ndim == x.ndim and all(m in (1, n) for m, n in zip(t.shape, x.shape))]
        return r.choice([*alike, weight(*(r.choice([1, n]) for n in x.shape))])

    def statistic(x):
        axes = r.sample(range(x.ndim), r.randint(1, x.ndim))
        y = arrays.reduce(x, r.choice(["mean", "max", "sum"]), axes)
        return arrays.reshape(y, [1 if d in axes else n for d, n in enumerate(x.shape)])

    def window(x):
        size = [r.randint(1, 3) for _ in x.shape[2:]]
        return nn.Window(
            size, [r.randint(1, 2) for _ in size], [(k // 2, k // 2) for k in size], [1] * len(size), False
        )

    def conv(x):
        w, groups = window(x), r.choice([g for g in (1, 2, x.shape[1]) if x.shape[1] % g == 0])
        return nn.conv(x, weight(groups * r.randint(1, 2), x.shape[1] // groups, *w.size), w, groups)

    def gather(x):
        d = r.randrange(x.ndim)
        return arrays.take(x, weight(3, data=rng.integers(-x.shape[d], x.shape[d], 3)), d)

    steps = [
        reshape,
        reshape,
        statistic,
        gather,
        lambda x: arrays.transpose(x, r.sample(range(x.ndim), x.ndim)),
        lambda x: arrays.take_ranges(
            x, [range(n)[r.randrange(n) % 2 :: r.choice([1, 1, 2, -1])] for n in x.shape]
        ),
        lambda x: arrays.broadcast_to(x, [3 if n == 1 else n for n in x.shape]),
        lambda x: arrays.pad(x, [(r.randrange(2), r.randrange(2)) for _ in x.shape], 0.5),
        lambda x: arrays.concatenate([x, arrays.elementwise(tw.sin, x)], r.randrange(x.ndim)),
        lambda x: arrays.elementwise(r.choice([tw.tanh, lambda a: a * 0.5, lambda a: a / 3]), x),
        lambda x: arrays.elementwise(lambda a, b: a - b, x, partner(x)),
        lambda x: arrays.elementwise(lambda a, b: a * b, partner(x), x),
        lambda x: nn.softmax(x, r.randrange(x.ndim)),
        lambda x: nn.norm(x, [x.ndim - 1], weight(x.shape[-1]), None, 0.1),
        lambda x: nn.matmul(x, weight(x.shape[-1], r.choice([1, 4, 6]))),
        lambda x: nn.attention(x, x, x),
        lambda x: conv(x) if x.ndim > 2 else x,
        lambda x: nn.pool(x, r.choice(["max", "avg"]), window(x), False, False) if x.ndim > 2 else x,
    ]
    shape = [r.choice([1, 2, 3, 4, 6]) for _ in range(r.randint(2, 4))]
    inputs = [tw.placeholder(shape, "float64", name) for name in "ab"]
    pool = list(inputs)
    for _ in range(r.randint(2, 12)):
        y = r.choice(steps)(r.choice(pool[-2:] + pool[-1:] * 2))
        pool += [y] * (math.prod(y.shape) < 1500)
    outputs = [arrays.elementwise(lambda a: a, t) for t in (pool[-1], *r.sample(pool, r.randrange(2)))]
    return inputs, outputs, values


def check(seed, run):
    inputs, outputs, values = random_graph(seed)
    data = [np.random.default_rng(seed + n).standard_normal(x.shape) for n, x in enumerate(inputs)]
    weights = [t for t in upstream(outputs) if t.buffer in values]
    plain = tw.prim_func([*inputs, *weights, *outputs])
    want = tw.reference(plain, *data, *(values[t.buffer] for t in weights))
    module = assemble(inputs, {f"y{n}": y for n, y in enumerate(outputs)}, values)
    for func in module.functions.values():
        assert not any(unproved(block.definition.value) for block in func.blocks.values())
    got = run(module, *data)
    got = got.values() if isinstance(got, dict) else got if len(outputs) > 1 else [got]
    for ours, theirs in zip(got, want if len(outputs) > 1 else [want], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_random_graphs(first):
    for seed in range(first, first + 20):
        check(seed, tw.reference)


@pytest.mark.parametrize("seed", range(200, 220))
def test_random_graphs_built(seed):
    check(seed, lambda module, *data: tw.build(module, "llvm")(*data))
