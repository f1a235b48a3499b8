"""What would need a driver: it runs some other way, or the simulator says that it can't."""

import sys

import pytest
import torch
from torch import distributed, nn

import spanwise


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_runs_after_the_calls_that_would_be_fused(traced):
    def gelu(x):
        return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))

    values, could_fuse = torch.arange(4.0), torch._C._jit_can_fuse_on_gpu()
    with spanwise.simulate("2xT4"):
        torch._C._jit_override_can_fuse_on_gpu(True)
        scripted = torch.jit.trace(gelu, values.cuda(1)) if traced else torch.jit.script(gelu)
        assert all(torch.equal(scripted(values.cuda(1)).cpu(), gelu(values)) for _ in range(4))
    assert torch._C._jit_can_fuse_on_gpu() == could_fuse


def test_what_needs_a_driver_is_refused_by_name():
    with spanwise.simulate("2xT4"), torch.library._scoped_library("extension", "DEF") as extension:
        extension.define("double(Tensor values) -> Tensor")
        extension.impl("double", lambda values: values * 2, "CUDA")
        layer, inputs = nn.Linear(2, 2).cuda(), torch.ones(4, 2).cuda()
        attempts = {
            "nn.DataParallel": lambda: nn.DataParallel(layer)(inputs),
            "DistributedDataParallel": lambda: nn.parallel.DistributedDataParallel(layer),
            "NCCL": lambda: distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1),
            "extension::double": lambda: torch.ops.extension.double(inputs),
            "sparse": inputs.to_sparse,
        }
        for name, attempt in attempts.items():
            with pytest.raises(spanwise.SpanwiseError, match=f"the simulator can't run {name}"):
                attempt()
        assert torch.equal(nn.DataParallel(layer, [0])(inputs), layer(inputs))


def test_any_other_call_of_the_driver_is_explained(capsys):
    error = RuntimeError("CUDA error: CUDA driver version is insufficient for CUDA runtime version")
    with pytest.raises(spanwise.SpanwiseError, match="calls the CUDA driver itself"), spanwise.simulate("T4"):
        sys.excepthook(RuntimeError, error, None)
        raise error
    assert "error[simulator]" in capsys.readouterr().err
