"""The engine's steps run fewer kernels, and give the same answers."""

import pytest
import torch

import spanwise
import tiny
from spanwise import verify
from spanwise.kernels.rowwise.program import Launches
from spanwise.planning.blocks import find_blocks
from spanwise.utils.override import overrides_of
from spanwise.worker import fusion
from spanwise.worker.graphs import pool
from support import shrunken
from support.engines import TinyEngine, reference, text
from support.stages import InStages


def check_answers(engine, model):
    prompts = text(5, 20)
    torch.testing.assert_close(engine.answer(prompts, 3).logits, reference(model, prompts, 3), rtol=1e-3, atol=1e-3)


def kernels_in_a_layer(engine, rig):
    """In a decode step, on average."""
    engine.add(*text(5), steps=3)
    engine.step()
    blocks, counts = [block.module for block in find_blocks(engine.model)], []
    first = blocks[0].register_forward_pre_hook(lambda *_: counts.append(rig.launches))
    last = blocks[-1].register_forward_hook(lambda *_: counts.append(rig.launches))
    with first, last:
        engine.finish()
    return round((counts[-1] - counts[-2]) / len(blocks))


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", 42, 18),
        ("qwen3", 58, 20),
        ("qwen3_moe", 67, 29),
        ("qwen3_5_text", 64, 25),
        ("gemma3_text", 87, 23),
        ("gemma4_text", 150, 54),
        ("gpt_oss", 63, 30),
    ],
)
def test_the_kernels_in_a_layer(family, before, after, monkeypatch):
    monkeypatch.setattr(verify.supervisor, "barred", {(pool.NAME, "cuda:0")})  # so that each kernel is a launch
    model = shrunken.build(family, "text")[0].bfloat16()
    with spanwise.simulate("RTX3090") as rig:
        engine = TinyEngine.of(model)
        with_fusion = kernels_in_a_layer(engine, rig)
        for override in [each for module in model.modules() for each in overrides_of(module)]:
            if isinstance(override, fusion._FusedMethod):
                override.remove()
        without = kernels_in_a_layer(engine, rig)
    assert engine.notes == []
    assert with_fusion <= after
    assert without - with_fusion >= before - after


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny.tiny_model(num_hidden_layers=3)
    model.generation_config.eos_token_id = None
    return model, tiny.save(tmp_path_factory.mktemp("llama"), model)


def programs_of(replacements):
    return {variant[0] for (name, _, variant), passed in replacements._proved.items() if passed and name == fusion.NAME}


@pytest.mark.transformers4
@pytest.mark.parametrize(("enforce_eager", "programs"), [(False, 3), (True, 0)])
def test_a_loaded_model_has_its_norms_rope_and_gates_fused(enforce_eager, programs, llama):
    engine = TinyEngine.load(llama[1], gpus=None, device_map="cpu", enforce_eager=enforce_eager)
    check_answers(engine, llama[0])
    assert (engine.notes, len(programs_of(engine.batching.runner.replacements))) == ([], programs)


def test_it_is_barred_after_a_crash(llama, monkeypatch):
    monkeypatch.setattr(verify.supervisor, "barred", {(fusion.NAME, "cpu")})
    engine = TinyEngine.load(llama[1], gpus=None, device_map="cpu")
    assert (engine.notes, programs_of(engine.batching.runner.replacements)) == ([], set())


def test_every_rank_gives_up_kernels_that_pass_their_proofs_but_not_the_trial(llama, monkeypatch):
    def wrong_for_long_prompts(self, given, layers, own=Launches.__call__):
        result = own(self, given, layers)
        return -result if layers and result.shape[1] > 3 else result

    monkeypatch.setattr(Launches, "__call__", wrong_for_long_prompts)
    engine = InStages(llama[1], stages=2)
    check_answers(engine, llama[0])
    [note], [follower] = engine.notes, engine.stages
    assert "other logits than generate()" in note.message
    assert (len(programs_of(follower.replacements)), follower.replacements.is_on) == (3, False)
