"""Spanwise's Triton kernels themselves, in Triton's interpreter, inside graphs and inside a served model."""

import pytest
import torch

import spanwise
import tiny
from packings import PACKINGS, by_definition, random_packed
from spanwise import verify
from spanwise.kernels.packed.gpu import TritonProduct
from support.real_kernels import compare


@pytest.mark.slow
def test_a_served_model_writes_the_plain_paths_tokens(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, eos_token_id=None)
    (places := tmp_path / "map.json").write_text('{"": 0, "model.layers.1": 1}')
    folder = tiny.save(tmp_path / "model", model.bfloat16())
    outcome = compare(folder, "Hi", tokens=4, context=48, placement=[f"--device-map={places}"])
    assert outcome.has_passed, outcome
    in_a_block = {"packed_product": 7, "paged_attention": 1}
    in_a_step = {(f"cuda:{gpu}", name): in_a_block[name] for gpu in (0, 1) for name in in_a_block}
    in_a_step["cuda:0", "packed_product"] += 1  # the head
    assert outcome.replayed == {kernel: 3 * count for kernel, count in in_a_step.items()}


def test_a_capture_runs_no_kernel_and_a_replay_reads_the_new_inputs():
    matrix, given = random_packed(PACKINGS["4bit"], (300, 256)), torch.randn(2, 3, 256).bfloat16()
    with spanwise.simulate("RTX3090", real_kernels=True) as rig:
        on_gpu, inputs, graph = matrix.map(torch.Tensor.cuda), given[0].cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = TritonProduct().product(inputs, on_gpu)
        assert not rig.interpreted
        for each in given:  # with a card's tiles, and then with larger ones
            inputs.copy_(each)
            graph.replay()
            assert verify.matches(output.cpu(), each.float() @ by_definition(matrix).T, torch.bfloat16)
        assert rig.interpreted == rig.interpreted_in_replays == {"packed_product": 2}
