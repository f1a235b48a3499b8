"""DataParallel, `torch.cuda.comm` and NCCL stay off the links between GPUs."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.cuda import comm
from transformers import AutoModelForCausalLM

import spanwise
import tiny
from spanwise.patches.nccl import HOST_ROUTE
from support import shrunken

pytestmark = pytest.mark.transformers4
IDS = torch.arange(3, 23).view(5, 4)


class Logits(nn.Module):
    """Also gives the GPU that computed each row."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        vectors = self.model.get_input_embeddings()(ids)
        logits = self.model(inputs_embeds=vectors, use_cache=False).logits
        return logits, torch.full_like(ids[:, 0], self.model.lm_head.weight.get_device()).to(logits.device)


def assert_parallel_is_whole(model, on_cpu, inputs=IDS):
    (logits, gpus), (expected, _) = nn.DataParallel(Logits(model))(inputs), Logits(on_cpu)(IDS)
    assert gpus.tolist() == [0, 0, 0, 1, 1]
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    for each in (logits, expected):
        each.square().mean().backward()
    gradients = [[w.grad.cpu() for w in each.parameters() if w.requires_grad] for each in (model, on_cpu)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("source", ["cuda:0", "cuda:1", "cpu"])
def test_data_parallel_gives_one_device_s_logits_and_gradients(rig, llama_folder, source):
    model = AutoModelForCausalLM.from_pretrained(llama_folder).cuda()
    assert_parallel_is_whole(model, tiny.tiny_model(), IDS.to(source))


def test_so_does_a_packed_model_without_protect(tmp_path):
    shrunken.build("mixtral", "text")[0].save_pretrained(tmp_path)
    on_cpu, _ = spanwise.load(tmp_path, device_map="cpu", quantize="4bit")
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        assert_parallel_is_whole(spanwise.load(tmp_path, gpus=[0], quantize="4bit")[0], on_cpu, IDS.cuda())
        assert rig.peer_copies == 0


def test_every_function_of_comm(rig):
    def found(tensors):
        return [(tensor.get_device(), tensor.tolist()) for tensor in tensors]

    def rooms(*sizes):
        return [torch.zeros(size, device=f"cuda:{index}") for index, size in enumerate(sizes)]

    values = torch.tensor([1.0, 2, 3]).cuda(1)
    both, parts = [(0, [1, 2, 3]), (1, [1, 2, 3])], [(0, [1]), (1, [2, 3])]
    assert found(comm.broadcast(values, [0, 1])) == found(comm.broadcast(values, out=rooms(3, 3))) == both
    assert found(each[1] for each in comm.broadcast_coalesced([values[:1], values], [1, 0])) == both[::-1]
    assert found(comm.scatter(values, [0, 1], [1, 2])) == found(comm.scatter(values, out=rooms(1, 2))) == parts
    assert found(comm.scatter(values[:1], [0, 1])) == parts[:1]
    chunks, copies = comm.scatter(values, [0, 1]), comm.broadcast(values, [0, 1])
    assert found([comm.gather(chunks, out=rooms(3)[0]), comm.gather(chunks, destination=1)]) == both
    assert found([comm.gather(chunks, destination="cpu")]) == [(-1, [1, 2, 3])]
    assert found([comm.reduce_add(copies, 1)]) == [(1, [2, 4, 6])]
    assert found(comm.reduce_add_coalesced([[each] for each in copies], 0)) == [(0, [2, 4, 6])]
    with pytest.raises(RuntimeError, match="shape"):
        comm.broadcast(values[:1], out=rooms(3, 3))


def test_a_bare_storage(rig):
    source, target = torch.ones(4).cuda(0), torch.zeros(4).cuda(1)
    target.untyped_storage().copy_(source.untyped_storage())
    assert target.tolist() == [1, 1, 1, 1]


def variables():
    return {name: os.environ.get(name) for name in HOST_ROUTE}


def test_nccl_starts_with_its_peer_copies_off(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    before = variables()
    with spanwise.simulate("2xT4"), spanwise.protect():
        assert variables() == HOST_ROUTE
        assert not torch.cuda.can_device_access_peer(0, 1)
        for start in (
            lambda: distributed.init_process_group("nccl", store=distributed.HashStore(), world_size=2, rank=0),
            lambda: torch.cuda.nccl.all_reduce([torch.ones(1).cuda(0), torch.ones(1).cuda(1)]),
        ):
            os.environ["NCCL_P2P_DISABLE"] = "0"
            with pytest.raises(spanwise.SpanwiseError, match="the simulator can't run NCCL"):
                start()
            assert os.environ["NCCL_P2P_DISABLE"] == "1"
    assert variables() == before


def test_protect_refuses_once_nccl_has_started_with_them_on(monkeypatch):
    class Group(SimpleNamespace):
        __hash__ = object.__hash__

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setitem(distributed.distributed_c10d._world.pg_backend_config, Group(size=lambda: 2), "cuda:nccl")
    with pytest.raises(spanwise.SpanwiseError, match="before init_process_group"):
        spanwise.protect()
    os.environ["NCCL_P2P_DISABLE"] = "1"
    spanwise.protect().close()
    assert variables() == HOST_ROUTE
