"""A tuned kernel as a PyTorch custom operator. Needs `pip install torch`."""

import torch

import tilewright as tw

BATCH, FEATURES, UNITS = 64, 256, 128


def register(kernel: tw.Kernel) -> torch.library.CustomOpDef:
    """Make `kernel`, which computes `relu(x @ weight.T + bias)`, the operator `tilewright::dense_relu`."""

    @torch.library.custom_op("tilewright::dense_relu", mutates_args=(), device_types="cpu")
    def dense_relu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(BATCH, UNITS)
        # The kernel works on the tensors' own memory, through DLPack, which takes only detached ones.
        kernel(x.detach(), weight.detach(), bias.detach(), out)
        return out

    @dense_relu.register_fake  # for torch.compile and torch.export
    def _(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return x.new_empty(BATCH, UNITS)

    def remember(ctx, inputs, output) -> None:
        ctx.save_for_backward(*inputs[:2], output)

    def backward(ctx, gradient):
        x, weight, output = ctx.saved_tensors
        gradient = gradient * (output > 0)
        return gradient @ weight, gradient.T @ x, gradient.sum(0)

    dense_relu.register_autograd(backward, setup_context=remember)
    return dense_relu


def main(trials: int = 64) -> None:
    result = tw.tune(tw.ops.dense(m=BATCH, n=UNITS, k=FEATURES, activation="relu"), "llvm", trials=trials)
    register(result.kernel)

    layer, x = torch.nn.Linear(FEATURES, UNITS), torch.randn(BATCH, FEATURES)
    ours, theirs = torch.ops.tilewright.dense_relu(x, layer.weight, layer.bias), layer(x).relu()
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    print(f"tilewright::dense_relu matches PyTorch, and its kernel takes {result.latency_s * 1e6:.1f} us")


if __name__ == "__main__":
    main()
