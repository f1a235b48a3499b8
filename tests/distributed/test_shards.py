"""Tensor-parallel ranks stay in step and give one process's logits, whatever fails on one of them."""

import gc
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import spanwise
import tiny
from compat import habits
from spanwise import verify
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.distributed.lockstep import OutOfStep
from spanwise.engine.events import Failed
from spanwise.patches.base import Patch
from spanwise.utils.scoped import patched
from spanwise.verify import logits_error
from spanwise.worker import batching
from spanwise.worker.cache import paged_attention
from spanwise.worker.graphs.recorder import Uncapturable
from spanwise.worker.rank_group import rpc
from spanwise.worker.step_graphs import Shape
from support.drafts import assert_drafts_change_nothing
from support.engines import as_inputs, reference, saved, text
from support.mtp import save_with_head, tiny_base
from support.mtp_drafts import plain_logits, recorded_drafts, replays_drafts
from support.shards import InShards, own
from support.speculation import fixed_depth

_FOR_SPEED = {"context": 64, "dtype": "float32"}
shared = SimpleNamespace()  # what the followers get by being forks


def assert_right(engine, model, prompts, steps=4):
    answers = engine.answer(prompts, steps)
    torch.testing.assert_close(answers.logits, reference(model, prompts, steps), rtol=1e-4, atol=1e-4)
    return answers


def fail_once(rank, model, culprits, path, error):
    """On those ranks, the module at `path` raises in its next call."""

    def fail(module, args):
        hook.remove()
        raise error

    if rank in culprits:
        hook = model.get_submodule(path).register_forward_pre_hook(fail)


@rpc
def cached_heads(plan, kv_cache):
    return [pages.shape[2] * (pages.shape[3] > 1) for (_, kind), pages in kv_cache.pages.items() if kind == "keys"]


@rpc
@torch.inference_mode()
def spoil(plan, kv_cache):
    for tensor in (*kv_cache.pages.values(), *kv_cache.states.values()):
        tensor.fill_(1)


def kept_caches(rank, model):
    return rank and sorted(type(each).__name__ for each in own.runner._kept.values())


class TestAHybridOnThreeRanks:
    """It has two KV heads, so one rank has no keys of each layer."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        return tiny_base(eos_token_id=None)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model, tmp_path_factory):
        model.save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
        options = {"device_map": "cpu", "speculate": "ngram", "host_cache": "4MiB"}
        with Patch.scope(), InShards(folder, 3, **options, **_FOR_SPEED) as engine:
            yield engine

    @pytest.fixture(autouse=True)
    def _afresh(self, engine):
        engine.scheduler.empty_cache()
        with fixed_depth(0):
            yield

    def test_each_rank_keeps_only_its_heads(self, engine, model):
        assert not assert_right(engine, model, text(5, 37, 9)).alone
        by_rank = engine.ranks.collective_rpc(cached_heads, engine.batching.runner.kv_cache)
        assert {sum(layer) for layer in zip(*by_rank, strict=True)} == {model.config.num_key_value_heads}
        assert (engine.notes, engine.batching.runner.is_ragged) == ([], True)

    def test_a_prefix_comes_back_from_every_rank_s_host_cache(self, engine, model):
        engine.scheduler._snapshots._interval = 16  # so that a short prompt's state is worth swapping out
        [first] = assert_right(engine, model, text(37)).sequences
        engine.scheduler.blocks.evict_all()
        engine.answer([as_inputs([3])], 1)  # the copies are made before the next step
        engine.ranks.collective_rpc(spoil, engine.batching.runner.kv_cache)
        [second] = assert_right(engine, model, [as_inputs([*first.tokens, 7])]).sequences
        assert second.cached_tokens >= 37

    def test_drafts_and_graphs_that_are_captured_among_answers(self, engine, monkeypatch):
        monkeypatch.setattr(batching, "_EAGER_STEPS", 2)
        with patched(engine.batching.fast, _steps=type(engine.batching.fast._steps)()):
            assert_drafts_change_nothing(engine, text(5, 20), depths=(3, 0, 3))
        assert {shape.count for shape in engine.batching.runner.graphs} == {1, 4}
        engine.batching.release()

    @pytest.mark.parametrize(
        ("culprits", "path"),
        [
            ([0], "model.embed_tokens"),
            ([1], "model.layers.1"),
            ([0, 2], "model.layers.0.mlp"),
            ([2], "lm_head"),
            ([0], "lm_head"),
        ],
    )
    def test_a_pass_that_fails_on_some_ranks_is_repeated_on_all(self, engine, model, culprits, path):
        prompts = text(5, 5)
        engine.on_each(fail_once, culprits, path, ValueError("it is told to"))
        before = engine.worker.forward_passes
        answers = engine.answer(prompts, 2, staggered=False)
        torch.testing.assert_close(answers.logits, reference(model, prompts, 2), rtol=1e-4, atol=1e-4)
        assert engine.worker.forward_passes > before + 2

    def test_a_request_s_own_error_names_the_rank(self, engine, model):
        engine.on_each(fail_once, [2], "model.layers.1", ValueError("it is told to"))
        engine.add(text(5)[0], emit=(events := []).append)
        engine.finish()
        assert isinstance(events[-1], Failed)
        assert events[-1].findings[0].message.startswith("rank 2: ")
        assert_right(engine, model, text(6))

    def test_without_memory_on_one_rank_all_go_through_generate(self, engine, model):
        engine.on_each(fail_once, [1], "model.layers.1", torch.cuda.OutOfMemoryError("it is told so"))
        assert assert_right(engine, model, text(9)).alone == {0}
        assert not assert_right(engine, model, text(6)).alone
        gc.collect()
        assert engine.on_each(kept_caches)[1:] == [["KVCache", "Replacements"]] * 2


def test_pictures_and_a_rank_that_is_lost(tmp_path):
    prompts, expected = saved("qwen3_vl", tmp_path)
    with InShards(tmp_path, picture=prompts[-1], device_map="cpu", enforce_eager=True, dtype="float32") as engine:
        answers = engine.answer(prompts[-3:])
        torch.testing.assert_close(answers.logits, expected[-3:], rtol=1e-4, atol=1e-4)
        assert (bool(engine.batching.pictures), answers.alone) == (True, set())
        engine.followers[0].kill()
        engine.followers[0].join()
        with pytest.raises(OutOfStep, match="rank 1 has gone"):
            engine.answer(prompts[:1])


_WITH_AN_ATTENTION_MODULE = """
class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.head_dim = width // HEADS

    def forward(self, x, past):
        q, k, v = self.qkv_proj(x).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        return self.o_proj(flash_attn_func(q, k, v, causal=True).flatten(2)), (k, v)


class TextLayer(TextLayer):
    def __init__(self, width, gain):
        super().__init__(width, gain)
        del self.mix, self.out
        self.attn = Attention(width)

    def forward(self, x, positions, past):
        output, pair = self.attn(self.norm(x) + self.waves[positions].to(x.dtype), past)
        return x + self.gain * output, pair
"""


def test_own_code_with_a_cache_of_tuples_and_no_decoder_module(tmp_path):
    source = habits.save(tmp_path / "sharded_habits") / "modeling_habits.py"
    source.write_text(source.read_text() + _WITH_AN_ATTENTION_MODULE)
    weights = {
        name.replace("mix", "attn.qkv_proj").replace("out", "attn.o_proj") if name.startswith("layers") else name: each
        for name, each in habits.weights().items()
    }
    save_file(weights, source.with_name("model.safetensors"), {"format": "pt"})
    with InShards(source.parent, trust_remote_code=True, device_map="cpu", enforce_eager=True, context=64) as engine:
        answers = engine.answer([as_inputs(ids := [11, 52, 93])])
        assert answers.logits[0].argmax(-1).tolist() == habits.answer(ids)


def no_room(rank, model):
    def refuse(*arguments):
        raise Uncapturable("it is told so")

    if rank == 1:
        own.runner._runner.kv_cache.graphs.record = refuse


def counts(rank, model):
    rig = shared.rig
    counted = rig.launches, sum(kernels["nccl_all_reduce"] for kernels in rig.kernels)
    rig.start_roofline()
    return counted


class TestOnUnequalCardsWithBrokenLinks:
    @pytest.fixture(scope="class")
    @classmethod
    def parts(cls):
        model = tiny_base("glm4_moe", eos_token_id=None, first_k_dense_replace=2, num_hidden_layers=2)
        return model, MtpHead.for_model(model)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, parts, tmp_path_factory):
        folder = save_with_head(tmp_path_factory.mktemp("with head"), *parts)
        with (
            spanwise.simulate("RTX3090,RTX3060", ["peer-zeros"]) as shared.rig,
            InShards(folder, speculate="mtp", **_FOR_SPEED) as engine,
        ):
            yield engine

    def test_the_cost_of_a_decode_step(self, engine, parts):
        assert (engine.notes, engine.peers.collective, engine.worker.limits.runs_ahead) == ([], "NCCL", True)
        assert not engine.batching.fast.gathers
        with fixed_depth(0):
            sequence = engine.add(text(9)[0], 8)
            while len(sequence.tokens) < 9 + 2:
                engine.step()
            before = engine.on_each(counts)
            engine.step()
            after = engine.on_each(counts)
            engine.finish()
        for (earlier, _), (launches, reductions) in zip(before, after, strict=True):
            assert 0 < launches - earlier <= 40
            assert reductions == 2 * len(parts[0].model.layers)

    def test_the_mtp_head_drafts_through_the_sharded_output_layer(self, engine, parts):
        (model, head), prompts = parts, text(7)
        expected = [*prompts[0]["input_ids"][0].tolist(), *reference(model, prompts, 10)[0].argmax(-1).tolist()]
        with fixed_depth(3), recorded_drafts([expected]) as drafts:
            assert engine.answer(prompts, 10).sequences[0].tokens == expected
        assert max(logits_error(draft.logits, plain_logits(model, head, draft)) for draft in drafts) < 1e-3
        assert (engine.notes, replays_drafts(engine.batching)) == ([], True)
        assert Shape(1, 4, 64) in engine.batching.runner.graphs

    def test_a_failure_between_nccl_s_collectives(self, engine, parts):
        engine.on_each(fail_once, [1], "model.layers.1", torch.cuda.OutOfMemoryError("it is told so"))
        with fixed_depth(0):
            assert assert_right(engine, parts[0], text(11)).alone == {0}
            assert not assert_right(engine, parts[0], text(12)).alone

    def test_a_graph_that_fails_on_one_rank_is_dropped_on_all(self, engine, parts):
        with fixed_depth(1):
            assert_right(engine, parts[0], text(3), 1)  # which takes the KV cache back from any generate()
            engine.on_each(no_room)
            assert_right(engine, parts[0], text(13))
        assert Shape(1, 2, 64) not in engine.batching.runner.graphs
        assert "on rank 1, it is told so" in engine.notes.pop().message


def without_paged_attention(rank, model):
    if rank == 1:
        verify.supervisor.barred = frozenset({(paged_attention.NAME, "cuda:0")})


def test_the_8bit_cache_on_one_card_with_a_kernel_that_one_rank_lacks(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=2, head_dim=32, initializer_range=0.05, eos_token_id=None)
    model.save_pretrained(tmp_path)
    options = {"gpus": [0, 0], "kv_cache": "8bit", "prepare": without_paged_attention}
    with spanwise.simulate("RTX3090"), InShards(tmp_path, contexts=1, **options, **_FOR_SPEED) as engine:
        assert (bool(engine.batching.runner.kv_cache.paged_attention), engine.batching.fast.gathers) == (True, True)
        [logits], [expected] = engine.answer(text(20), 2).logits, reference(model, text(20), 2)
        assert 1e-5 < logits_error(logits, expected) < 0.02
        assert (engine.peers.collective, bool(engine.batching.runner.graphs)) == ("gloo", True)
