"""The engine's plans: what they budget, what they foresee, and what happens where the trial finds otherwise."""

import json

import pytest
import transformers
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from spanwise.findings import SpanwiseError
from spanwise.utils.units import GiB
from spanwise.worker import batching, step_graphs, worker
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.step_tracer import StepTracer
from spanwise.worker.trial import Trial
from support.engines import TinyEngine, text
from support.shrunken import tiny_config
from support.tight import engine_plan, read_whole_context, save_family, tight_cards

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
CONTEXT = 4096


@pytest.fixture(autouse=True)
def _one_graph(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1,))


@pytest.fixture
def gpt_oss(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    return tmp_path


@pytest.fixture(scope="module")
def narrow_llama(tmp_path_factory):
    """Its whole prompts take several times what its chunks do."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 256}
    model = tiny.tiny_model(**sizes, max_position_embeddings=CONTEXT, eos_token_id=None)
    return tiny.save(tmp_path_factory.mktemp("narrow"), model)


def planned(*arguments):
    return json.loads(CliRunner().invoke(app, ["plan", *map(str, arguments), "--json"]).stdout)


def test_a_long_context_fits_the_engine_and_the_command_says_that_load_needs_more(gpt_oss):
    plan = planned(gpt_oss, "--simulate", "RTX3090", "--context", 100_000)
    [gpu], [note] = plan["gpus"], [each for each in plan["findings"] if each["cause"] == "out-of-memory"]
    assert (plan["version"], plan["fits"], plan["prefill_chunk"], note["severity"]) == (1, True, 1024, "note")
    assert "spanwise.load would need" in note["message"]
    full, window = (12 * 2 * 8 * 64 * 2 * tokens for tokens in (100_000, 128 + 1024))
    assert gpu["cache"] == pytest.approx(full + window, rel=1e-3)
    assert gpu["activations"] < GiB / 2


def test_the_plain_path_is_budgeted_in_parts(gpt_oss):
    with spanwise.simulate("RTX3090"):
        plan = engine_plan(gpt_oss, context=100_000, enforce_eager=True)
    assert (plan.prefill_chunk, GiB / 4 < plan.gpus[0].activations < GiB) == (256, True)


def test_the_command_plans_a_pipeline(gpt_oss):
    plan = planned(gpt_oss, "--simulate", "2xRTX3090", "--stages", 2)
    assert [bool(gpu["blocks"]) for gpu in plan["gpus"]] == [True, True]
    assert plan["reasons"]["stages"] == "2, as asked: GPU 0; GPU 1"
    [refusal] = planned(gpt_oss, "--simulate", "RTX3090", "--stages", 2)["findings"]
    assert refusal["cause"] == "gpu-missing"


def test_one_trace_finds_the_longest_context_and_8_bits_nearly_double_it(gpt_oss, monkeypatch):
    traced, trace = [], StepTracer._trace_chunk
    monkeypatch.setattr(StepTracer, "_trace_chunk", lambda *args: traced.append(args) or trace(*args))
    with spanwise.simulate("RTX3090"):
        full, small = (engine_plan(gpt_oss, max_memory="14GiB", kv_cache=bits) for bits in (None, "8bit"))
    assert len(traced) == 2
    assert 1.8 < small.longest_context / full.longest_context < 2


@pytest.mark.parametrize(
    ("name", "prefill"),
    [
        ("mamba2", "in chunks of up to 32"),
        ("deepseek_v3", "in chunks of up to 16"),  # its code expands the cached latents, so it is padded
        ("mamba", "budgeted in one piece, because its code starts its recurrent state afresh"),
        ("minimax", "by generate(), one request at a time, because it has a cache of its own kind"),
    ],
)
def test_the_plan_foresees_the_trial(name, prefill, tmp_path):
    tiny_config(name).save_pretrained(tmp_path)
    with spanwise.simulate("A40"):
        plan, of_load = engine_plan(tmp_path, context=64, kv_cache="8bit"), spanwise.plan(tmp_path, context=64)
    assert plan.reasons["prefill"].startswith(prefill)
    assert (plan.prefill_chunk is None) == ("chunks" not in prefill)
    assert (plan.gpus == of_load.gpus) == any(each.cause == "usage" for each in plan.findings) == (name == "minimax")


@pytest.mark.parametrize(
    ("family", "card", "least"), [("gpt_oss", "RTX3090", 0.75), ("gpt_oss", "T4", 0.75), ("qwen3_5_text", "T4", 0.4)]
)
def test_a_whole_context_is_read_within_the_plan_and_uses_much_of_it(family, card, least, tmp_path):
    engine, [(plan, peak)] = read_whole_context(save_family(tmp_path, family), 2048, card=card)
    assert engine.worker.served_context == 2048
    assert engine.worker.limits.prefill_tokens > 0.6 * engine.batching.runner.ranks.plan.prefill_chunk
    assert least * plan < peak <= plan


def test_an_untied_embedding_stays_in_host_memory_only_where_it_must(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=2, dtype="float16").save_pretrained(tmp_path)
    with spanwise.simulate("A40"):
        roomy = engine_plan(tmp_path, context=512)
        tight = engine_plan(tmp_path, context=512, max_memory=roomy.gpus[0].needed - 1)
    assert (roomy.host_embedding, tight.host_embedding, tight.cpu_weights) == (0, 32_000 * 4096 * 2, 0)
    assert (tight.fits, tight.device_map["model.embed_tokens.weight"]) == (True, "cpu")
    assert tight.gpus[0].weights == roomy.gpus[0].weights - tight.host_embedding


def _unbatchable(*_):
    raise Unbatchable("of a test")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (batching, "runs_on", lambda device: False, "without the paged kernel"),
        (Trial, "takes_chunks", lambda trial: False, "reads a prompt in one piece"),
        (worker, "start_batching", _unbatchable, "its own generate()"),
    ],
)
def test_a_fallback_lowers_the_served_context(owner, name, replacement, cause, tmp_path, monkeypatch):
    """With eager attention and many heads, the plain path takes far more than the kernel."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}
    context = 16_384 if owner is batching else 1536
    folder = tiny.save(tmp_path, tiny.tiny_model(**sizes, max_position_embeddings=context, eos_token_id=None))
    monkeypatch.setattr(owner, name, replacement)
    with tight_cards(folder, context=context) as (rig, plan):
        engine = TinyEngine.load(folder, context=context)
        [warning] = [each for each in engine.notes if each.cause == "context-overflow"]
        served = engine.worker.served_context
        assert f"{served:,} tokens instead of {context:,}" in warning.message
        assert cause in warning.message
        engine.add(*text(min(served, 1536) - 2), 2)
        engine.finish()
        assert rig.peak_memory[0] <= plan.gpus[0].available


def test_a_request_is_refused_if_it_needs_generate_and_that_has_no_room(narrow_llama):
    with tight_cards(narrow_llama, context=CONTEXT) as (rig, _):
        engine = TinyEngine.load(narrow_llama, context=CONTEXT)
        fitting, long = (engine.add(prompt, 2) for prompt in text(1050, CONTEXT - 2))
        fitting.uses_generate = long.uses_generate = True
        with pytest.raises(SpanwiseError, match=r"needs the model's own generate\(\).*4,094 tokens in one piece"):
            engine.finish()
        assert (len(fitting.tokens), rig.out_of_memory_errors[0]) == (1052, 0)
