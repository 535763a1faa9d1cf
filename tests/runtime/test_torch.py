import importlib.util
import subprocess
import sys

from support import ROOT, needs

# PyTorch brings threads and an OpenMP runtime, so it stays out of the process that runs the other tests.
SCRIPT = """
import pytest, torch, torch_operator
import tilewright as tw

torch_operator.main(trials=2)
shapes = (64, 256), (128, 256), (128,)
assert torch.ops.tilewright.dense_relu(*(torch.empty(s, device="meta") for s in shapes)).shape == (64, 128)

for dtype in ("float32", "bfloat16", "float16", "int64"):
    kernel = tw.build(tw.ops.transpose(shape=(3, 5), dtype=dtype))
    x = torch.arange(15).reshape(3, 5).to(getattr(torch, dtype))
    for out in (x.new_zeros(5, 3), x.new_zeros(3, 5).T):
        kernel(x, out)
        assert torch.equal(out, x.T)
    with pytest.raises(ValueError, match="overlaps"):
        kernel(x, x.view(5, 3))
    for wrong in (x.to(torch.uint16), x.to("meta"), x.float().requires_grad_()):
        with pytest.raises(tw.TilewrightError, match=repr(kernel.params[0].name)):
            kernel(wrong)
"""


def test_the_custom_operator_example_and_tensors_as_arguments():
    needs(importlib.util.find_spec("torch"), "PyTorch")
    command = [sys.executable, "-B", "-c", SCRIPT]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "matches PyTorch" in done.stdout
