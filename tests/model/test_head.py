import numpy as np
import torch

from etude.model import head


def test_only_a_bounded_number_of_logits_outlives_the_forward_pass():
    kernels = head.HeadKernels()
    kernels.chunk_logits = 10 * 500
    hidden = torch.randn(1000, 8, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        rows = np.arange(1000)
        _, entropy = head.Head(torch.randn(500, 8)).score(
            hidden, rows, rows % 500, 1.0, None, kernels
        )
    numbers = sum(x.numel() for x in [*saved, *entropy.grad_fn.saved_logits.values()])
    assert numbers < 1000 * 500 / 10
