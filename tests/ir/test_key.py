"""Keys are blind to names, tell computations apart, and never change."""

import re

import tilewright as tw
from ir import samples
from tilewright.ir.key import family_key, workload_key

TEXT = samples.PLAIN["matmul and relu"]


def test_stored_keys_stay_valid():
    func = tw.parse(TEXT)
    assert (workload_key(func), family_key(func)) == ("w3d3098b7341b9856d8e3", "f83154242de430655aa39")


def test_names_do_not_count():
    renamed = re.sub(r"\b([ABCD]|v?[ijk]|main)\b", lambda name: "z" + name[0].swapcase(), TEXT)
    assert workload_key(tw.parse(renamed)) == workload_key(tw.parse(TEXT))
    assert workload_key(tw.parse(samples.MODULE.replace("square", "f"))) == workload_key(
        tw.parse(samples.MODULE)
    )


def test_everything_else_does():
    texts = [*samples.PLAIN.values(), *samples.FORMS.values(), samples.MODULE]
    texts += [
        TEXT.replace(*change)
        for change in [("= 1.0", "= 2.0"), ("6", "7"), ("max", "min"), ("B[vk, vj]", "B[3 - vk, vj]")]
    ]
    texts += [samples.MODULE.replace("] * A", "] + A")]
    assert len({workload_key(tw.parse(text)) for text in texts}) == len(texts)


def test_a_family_holds_all_sizes_of_one_computation():
    sizes = [(64, 32, 16), (1, 509, 3), (7, 1, 5)]
    keys = {family_key(tw.ops.matmul(m=m, n=n, k=k)) for m, n, k in sizes}
    assert len(keys) == 1
    assert family_key(tw.einsum("ik,jk->ij", (4, 5), (6, 5))) not in keys
    assert family_key(tw.parse(TEXT)) == family_key(tw.parse(TEXT.replace("= 1.0", "= 2.0"))) not in keys
