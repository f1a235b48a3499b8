"""The planner's estimates of a step's bytes and FLOPs, against the simulator's counts of the engine's steps."""

from dataclasses import replace

import pytest
import torch

import spanwise
import tiny
from packings import GGUF_PACKINGS
from spanwise.config import LoadOptions
from spanwise.hardware.gpus import describe_gpus
from spanwise.kernels.packed.layout import Packing
from spanwise.llm_engine import plan_engine
from spanwise.planning.speed import SpeedModel
from spanwise.planning.work import Kernels, Step, matrices_of
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.simulator.builds import with_suitable_build
from spanwise.worker.rank_group import RankGroup
from support.engines import TinyEngine, as_inputs

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "max_position_embeddings": 512}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
PROMPT = 80


@pytest.mark.parametrize(
    ("family", "changes", "cards", "options"),
    [
        ("llama", {}, "RTX3090,RTX3060", {"dtype": "bfloat16", "gpus": [0, 1]}),
        ("llama", {}, "P40", {"quantize": "4bit"}),
        ("qwen3_moe", EXPERTS, "RTX3090", {"quantize": "4bit"}),
        ("qwen3_moe", EXPERTS, "RTX3090", {"enforce_eager": True}),
        ("qwen3_5_text", HYBRID, "RTX3090", {}),
    ],
)
def test_estimates_follow_the_simulators_counts(tmp_path, family, changes, cards, options):
    folder = tiny.save(tmp_path, tiny.tiny_model(family, **WIDE | changes, initializer_range=0.02))
    with spanwise.simulate(cards) as rig, with_suitable_build():
        loader = plan_engine(folder, LoadOptions.of(context=256, **options))
        without_graphs = replace(loader.plan, gpus=tuple(replace(gpu, graphs=0) for gpu in loader.plan.gpus))
        engine = TinyEngine(loader.load(), RankGroup(without_graphs, None, loader.whole_prompts), contexts=1)
        model = SpeedModel(loader.needs, describe_gpus(), 256)

        def counted(tokens):
            rig.start_roofline()
            engine.add(as_inputs(list(range(4 + tokens, 4 + tokens + PROMPT))), tokens, temperature=0)
            engine.finish()
            return torch.tensor([[each.total() for each in counts] for counts in (rig.bytes_moved, rig.flops)])

        def estimated(step):
            total = torch.zeros(2, len(rig.cards))
            for gpu, work in model.work(loader.plan.device_map, step):
                total[:, gpu] += torch.tensor(work[:2])
            return total

        prefill, decode = counted(1), (counted(4) - counted(2)) / 2
    for step, counts, in_bytes in ((Step(1, PROMPT, 0), prefill, 0.25), (Step(1, 1, PROMPT + 2), decode, 0.12)):
        assert estimated(step)[0].tolist() == pytest.approx(counts[0].tolist(), rel=in_bytes)
        assert estimated(step)[1].tolist() == pytest.approx(counts[1].tolist(), rel=0.1)


@pytest.mark.parametrize(
    ("card", "code", "fast", "counts"),
    [
        *(("P40", code, False, [1]) for code in ("uint4", "int8", "fp8", "fp4")),
        ("P40", "uint4", True, [1, 8, 129]),
        ("RTX3090", "int8", True, [1, 130, 400]),
        ("RTX3090", "Q5_K", True, [1]),
    ],
)
def test_a_packed_product(card, code, fast, counts):
    """The plain path expands the weights. A kernel doesn't for few inputs, and for many does it in one pass."""
    with spanwise.simulate(card) as rig:
        layer, (gpu,) = PackedMatrix(), describe_gpus()
        packed = GGUF_PACKINGS.get(code, Packing(code, 128)).empty((1088, 1024), torch.device("cuda"))
        layer.hold(packed.map(torch.zeros_like), torch.float32)
        layer.scales.fill_(1)
        assert not (fast and enable_fast_paths(layer))
        [matrix] = matrices_of(layer, "", {}).values()
        for rows in counts:
            inputs = torch.ones(rows, 1024, device="cuda")
            rig.start_roofline()
            layer.product(inputs)
            *work, _ = matrix.work(rows, Kernels(gpu.capability, "float32", fast, True, gpu.peaks))  # not small ops
            assert sum(each.bytes_moved for each in work) == pytest.approx(rig.bytes_moved[0].total(), rel=0.1)
            assert sum(each.flops for each in work) == rig.flops[0].total()
