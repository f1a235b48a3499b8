"""The bytes, FLOPs and roofline that the simulator counts."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

import spanwise
from spanwise.hardware.card_table import CARDS
from spanwise.hardware.gpus import describe_gpus, reported_peaks
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing


@pytest.fixture(scope="module")
def rig():
    with spanwise.simulate("RTX3090,P40") as rig:
        yield rig


def counted(rig, run, gpu=0):
    rig.start_roofline()
    run()
    torch.cuda.synchronize(gpu)
    return rig.bytes_moved[gpu].total(), rig.flops[gpu].total()


def test_products_have_the_flops_of_torchs_counter(rig):
    layers = torch.nn.Sequential(torch.nn.Conv1d(4, 6, 3), torch.nn.Linear(8, 5))
    with FlopCounterMode(display=False) as reference:
        layers(inputs := torch.ones(2, 4, 10))
    layers, inputs = layers.cuda(1), inputs.cuda(1)
    assert counted(rig, lambda: layers(inputs), 1)[1] == reference.get_total_flops() > 0
    assert not rig.bytes_moved[0]


def test_an_op_moves_only_what_it_touches(rig):
    table, ids = torch.ones(1000, 8, device="cuda"), torch.arange(2, device="cuda")
    rows = table[:2].clone()
    assert counted(rig, lambda: table.T[1:]) == (0, 0)
    assert counted(rig, lambda: table + rows[:1].expand(1000, 8)) == (2 * table.nbytes + 32, 0)
    assert counted(rig, lambda: table[ids]) == (16 + 2 * 64, 0)
    assert counted(rig, lambda: table.index_copy_(0, ids, rows)) == (16 + 2 * 64, 0)
    assert counted(rig, table.zero_) == counted(rig, table.cpu) == (table.nbytes, 0)


def test_causal_attention_skips_half_of_the_keys(rig):
    heads = torch.ones(1, 2, 10, 8, device="cuda")
    assert counted(rig, lambda: scaled_dot_product_attention(heads, heads, heads)) == (4 * 640, 2 * 100 * 32)
    assert counted(rig, lambda: scaled_dot_product_attention(heads, heads, heads, is_causal=True))[1] == 2 * 55 * 32


def test_a_triton_kernel_counts_in_a_replay_and_not_in_a_capture(rig):
    rows, stack = torch.ones(4, 16, device="cuda"), Packing("int8").empty((8, 32, 16), torch.device("cuda"))
    routing, graph = Routing(torch.arange(4, device="cuda")[:, None], 8), torch.cuda.CUDAGraph()
    sorting = sum(each.nbytes for each in routing.by_expert)

    def run():
        TritonProduct().experts_product(rows, stack, routing)

    def capture():
        with torch.cuda.graph(graph):
            run()

    assert counted(rig, capture) == (0, 0)
    graph, rig.counts_work = torch.cuda.CUDAGraph(), False  # as when an engine starts
    capture()
    four_of_eight = 4 * 32 * (16 + 2) + rows.nbytes + sorting + 4 * 32 * 4
    assert counted(rig, graph.replay) == counted(rig, run) == (four_of_eight, 2 * 4 * 32 * 16)


def test_the_roofline_follows_the_card_and_the_dtype(rig):
    def seconds(gpu, dtype, rows):
        inputs, matrix = (torch.empty(size, 512, dtype=dtype, device=gpu) for size in (rows, 512))
        counted(rig, lambda: inputs @ matrix, gpu)
        return rig.seconds[gpu]["mm"]

    assert seconds(0, torch.float16, 1) == pytest.approx(2 * 514 * 512 / 936e9)
    assert seconds(0, torch.float32, 512) == pytest.approx(2 * 512**3 / 35.6e12)
    assert seconds(0, torch.bfloat16, 512) == pytest.approx(2 * 512**3 / 71e12)
    assert seconds(1, torch.bfloat16, 512) == pytest.approx(2 * 512**3 / 11.8e12)


def test_a_card_has_its_peaks_by_name_or_from_the_driver(rig, monkeypatch):
    card, known = torch.cuda.get_device_properties(0), describe_gpus()[0].peaks
    assert known == next(each.peaks for each in CARDS if each.name.endswith("RTX 3090"))
    vars(card).update(name="A card of next year", multi_processor_count=82, clock_rate=1_695_000)  # an RTX 3090's
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert describe_gpus()[0].peaks == pytest.approx(known, rel=0.01)
    del card.clock_rate, card.memory_clock_rate, card.memory_bus_width
    assert reported_peaks(card) == pytest.approx(known, rel=0.25)
