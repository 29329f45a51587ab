"""Each private interface of torch that Etude uses. A failure here names the one that changed."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from torch.testing import assert_close

from etude.optim import torch_private
from tests.private_names import modules_reaching_into


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_one_module_names_torchs_private_interfaces_and_none_names_tritons():
    assert modules_reaching_into("torch") == {"optim/torch_private.py"}
    assert modules_reaching_into("triton") == set()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_mkldnn_linear_pointwise_and_reorder_linear_weight():
    assert torch_private.has_onednn()
    x, weight, factor = noise(3, 16), noise(5, 16), noise(3, 5)
    packed, expected = torch_private.onednn_pack(weight), linear(x, weight, factor[0])
    assert_close(torch_private.onednn_linear(x, weight, factor[0]), expected)
    assert_close(torch_private.onednn_linear(x.T.contiguous().T, weight, factor[0]), expected)
    assert_close(torch_private.onednn_linear(x, packed, factor[0], "swish"), silu(expected))
    assert_close(torch_private.onednn_linear_mul(x, packed, factor[0], factor), expected * factor)


def test_scaled_dot_product_flash_attention_for_cpu_and_its_backward():
    query, grad = noise(2, 1, 4, 5, 8)
    key, value = noise(2, 1, 2, 5, 8)
    inputs = [x.requires_grad_() for x in (query, key, value)]
    settings = {"attn_mask": noise(5, 5), "scale": 0.3}
    expected = scaled_dot_product_attention(*inputs, **settings, enable_gqa=True)
    with torch.no_grad():
        output, log_sums = torch_private.cpu_flash_forward_op()(*inputs, **settings)
        gradients = torch_private.cpu_flash_backward_op()(
            grad, *inputs, output, log_sums, dropout_p=0.0, is_causal=False, **settings
        )
    assert log_sums.shape == (1, 4, 5)
    assert_close((output, *gradients), (expected, *torch.autograd.grad(expected, inputs, grad)))


def test_foreach_norm_mul_and_copy():
    tensors, copies = [torch.tensor([3.0, 4.0])], [torch.zeros(2, dtype=torch.bfloat16)]
    assert torch_private.foreach_norm(tensors) == [5]
    torch_private.foreach_scale(tensors, 2)
    torch_private.foreach_copy(copies, tensors)
    assert copies[0].tolist() == [6, 8]


def test_tensor_base():
    tensor = noise(2, 3)
    assert torch_private.view_base(tensor.T) is torch_private.view_base(tensor) is tensor


def test_cuda_clear_cublas_workspaces():
    """A build without CUDA lacks it, but has the same type stubs."""
    stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
    assert "def _cuda_clearCublasWorkspaces()" in stubs.read_text()


def test_dynamo_and_inductor_settings(monkeypatch):
    from torch._inductor import list_options

    assert set(torch_private.INDUCTOR_OPTIONS) <= set(list_options())
    graphs = []
    monkeypatch.setattr(torch_private, "COMPILER", lambda graph, _: graphs.append(graph) or graph)

    def scaled(x, y):
        return x * 3 + y.sum()

    for sizes in ((3, 3), (4, 7)):  # sizes that were equal at first need no second graph
        output = torch_private.call_compiled(scaled, *map(torch.ones, sizes))
        assert output.tolist() == [3 + sizes[1]] * sizes[0]
    assert len(graphs) == 1
    with pytest.raises(torch_private.compile_errors()):
        torch_private.call_compiled(lambda x: print(x), output)


def test_unflatten_of_a_device_mesh_and_the_chunk_list_and_spec_of_a_dtensor():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=4, world_size=6)
    try:
        world = init_device_mesh("cpu", (6,), mesh_dim_names=("world",))
        grid = torch_private.unflatten_mesh(world, {"rows": -1, "columns": 3})
        assert grid.mesh.tolist() == [[0, 1, 2], [3, 4, 5]]
        tensor = empty(5, 9, device_mesh=grid, placements=[Shard(0), Shard(1)])
        assert torch_private.local_box(tensor) == (slice(3, 5), slice(3, 6))
        other = torch_private.like(tensor, local := torch.ones(2, 3))
        assert (other.shape, other.placements) == (tensor.shape, tensor.placements)
        assert other.to_local().data_ptr() == local.data_ptr()
    finally:
        dist.destroy_process_group()
