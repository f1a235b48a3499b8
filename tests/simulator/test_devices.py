import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest
import torch
from torch import nn

import spanwise
import tiny
from spanwise.utils.units import GiB, MiB


def test_cards_are_described_by_torch_and_nvml_alike():
    with spanwise.simulate("A100, 2xt4:1GiB"):
        assert torch.cuda.device_count() == 3
        assert [torch.cuda.get_device_capability(index) for index in range(3)] == [(8, 0), (7, 5), (7, 5)]
        assert torch.cuda.mem_get_info(2) == (GiB, GiB)
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(1).uuid}")
        assert (pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).free) == ("Tesla T4", GiB)


@pytest.mark.parametrize(
    ("hardware", "faults", "named"),
    [("2xRTX4091", [], "RTX4091"), ("0xT4", [], "0xT4"), ("T4:lots", [], "lots"), ("T4", ["peer-zero"], "peer-zero")],
)
def test_a_wrong_name_is_named(hardware, faults, named):
    with pytest.raises(spanwise.SpanwiseError, match=named), spanwise.simulate(hardware, faults):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_arithmetic_is_the_cpus(dtype, mode):
    model = tiny.tiny_model().to(dtype)
    expected = model(tiny.prompt_ids()).logits
    with spanwise.simulate("12xT4"), mode():
        logits = model.cuda(11)(tiny.prompt_ids().cuda(11)).logits
        assert type(logits) is torch.Tensor
        assert logits.device == torch.device("cuda:11")
        assert torch.equal(logits.cpu(), expected)


def test_mixing_devices_raises_except_where_cuda_allows_it():
    with spanwise.simulate("2xT4"):
        first, second = torch.ones(3, device="cuda:0"), torch.ones(3, device="cuda:1")
        for other in (second, torch.ones(3)):
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                first + other
        with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
            first[second.long()]
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.ones(1, device="cuda:2")
        assert (first * torch.tensor(2))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_each_thread_has_its_own_current_device():
    with ThreadPoolExecutor(1) as older_thread:
        older_thread.submit(int).result()
        with spanwise.simulate("2xT4"), torch.cuda.device(1):
            here = torch.tensor([1.0]).cuda()
            assert here.device.index == 1
            assert here.to("cuda") is here
            assert older_thread.submit(lambda: torch.arange(2, device="cuda").device.index).result() == 0


def test_memory_is_counted_by_storage_and_runs_out():
    with spanwise.simulate("2xT4:8MiB") as rig:
        block = torch.empty(6 * MiB, dtype=torch.uint8, device="cuda:1")
        view = block[:10]
        del block
        assert rig.live_memory == {0: 0, 1: 6 * MiB}
        with pytest.raises(torch.cuda.OutOfMemoryError, match="GPU 1"):
            torch.ones(MiB, device="cuda:1")
        del view
        assert torch.cuda.memory_allocated(1) == 0
        assert rig.peak_memory[1] == torch.cuda.max_memory_allocated(1) == 6 * MiB


@pytest.mark.parametrize(("card", "quadratic"), [("A40", False), ("T4", True)])
def test_attention_is_charged_by_the_kernel_that_the_card_would_use(card, quadratic):
    with spanwise.simulate(card) as rig:
        heads = torch.ones(1, 1, 1024, 8, dtype=torch.bfloat16, device="cuda")
        nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        assert (rig.peak_memory[0] > 1024 * 1024) == quadratic


def test_tensors_can_be_copied_saved_resized_and_seeded():
    with spanwise.simulate("2xT4"):
        original, file = torch.arange(4.0, device="cuda:1"), io.BytesIO()
        torch.save(original, file)
        file.seek(0)
        for twin in (torch.load(file), copy.deepcopy(original), torch.abs(original, out=original.new_empty(0))):
            assert torch.equal(twin, original)
            assert twin.data_ptr() != original.data_ptr()
        drawn = torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        assert drawn.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(1)).tolist()


@pytest.mark.parametrize(
    "misuse", [lambda table, ids: table[ids], lambda t, ids: nn.functional.embedding(ids, t), torch.take]
)
def test_an_index_out_of_range_poisons_the_context(misuse, capsys):
    with spanwise.simulate("2xT4"):
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            misuse(torch.ones(4, 1, device="cuda"), torch.tensor([4], device="cuda"))
        assert "Assertion" in capsys.readouterr().err
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            torch.ones(1, device="cuda:1")


def test_nothing_is_left_behind():
    def state():
        owners = (torch.cuda, torch.Tensor, torch.UntypedStorage, torch.library.Library, pynvml)
        functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
        return functions, dict(os.environ), torch.Generator, torch._C._dispatch_dump("aten::add.Tensor")

    from transformers.utils import is_torch_cuda_available

    model = tiny.tiny_model()
    before, available = state(), is_torch_cuda_available()
    with pytest.raises(KeyError), spanwise.simulate("2xT4"):
        assert is_torch_cuda_available()
        spanwise.place(model, gpus="all")
        raise KeyError
    assert state() == before
    assert is_torch_cuda_available() == available


def test_a_cpu_build_is_refused_clearly(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(spanwise.SpanwiseError, match="CUDA build of PyTorch"), spanwise.simulate("T4"):
        pass


def test_a_histogram_of_integers(machine):
    experts = torch.tensor([0, 3, 3, 1, 3], dtype=torch.int32, device=machine.devices[-1])
    counts = torch.histc(experts, bins=4, min=0, max=3)
    assert (counts.tolist(), counts.dtype, counts.device) == ([1, 1, 0, 3], torch.int32, experts.device)


def test_a_matrix_product_into_a_wider_dtype(machine):
    row = torch.tensor([[2048, 1]], dtype=torch.float16, device=machine.devices[-1])
    column = torch.ones(2, 1, dtype=torch.float16, device=row.device)
    assert (row @ column).item() == 2048
    assert torch.mm(row, column, out_dtype=torch.float32).item() == 2049
    assert torch.bmm(row[None], column[None], out_dtype=torch.float32).item() == 2049
    assert torch.addmm(column[:1], row, column, out_dtype=torch.float32, beta=2).item() == 2051


@pytest.mark.parametrize(
    ("work", "launches", "syncs"),
    [
        (lambda x: x.view(2, 2).T[0], 0, 0),
        (lambda x: torch.empty_like(x), 0, 0),
        (lambda x: (x + 1).exp(), 2, 0),
        (lambda x: x.sum().item(), 2, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x.copy_(torch.ones(4)), 1, 1),
        (lambda x: x.copy_(torch.ones(4), non_blocking=True), 1, 0),
        (lambda x: x.to("cuda:1"), 1, 0),
        (lambda x: torch.cuda.current_stream().synchronize(), 0, 1),
    ],
)
def test_launches_and_syncs(work, launches, syncs):
    with spanwise.simulate("2xT4") as rig:
        values, rig.launches, rig.syncs = torch.ones(4, device="cuda"), 0, 0
        work(values)
        assert (rig.launches, rig.syncs) == (launches, syncs)
