"""An adapter that PEFT loads gives PEFT's logits. One that doesn't fit is refused before anything loads."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import spanwise
import tiny

pytestmark = pytest.mark.transformers4


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | settings)


CAUSAL = {"task_type": "CAUSAL_LM"}
METHODS = {
    "rsLoRA with ranks by layer": lambda: lora(use_rslora=True, rank_pattern={"down_proj": 2}),
    "DoRA": lambda: lora(use_dora=True),
    "a saved head and norm": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "LoRA on the embedding": lambda: lora(target_modules=["embed_tokens", "v_proj"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[11, 52]),
    "AdaLoRA": lambda: peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9, **CAUSAL),
    "IA3": lambda: peft.IA3Config(**CAUSAL),
    "LoHa": lambda: peft.LoHaConfig(target_modules=["q_proj"], **CAUSAL),
    "VeRA": lambda: peft.VeraConfig(r=4, target_modules=["q_proj"], **CAUSAL),
    "prompt tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "prefix tuning": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL),
}


def train(base, folder, config, rows=None):
    """Save an adapter whose every weight matters."""
    model = AutoModelForCausalLM.from_pretrained(str(base), **tiny.OFFLINE)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    tuned = peft.get_peft_model(model, config).eval()
    for weight in tuned.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 5
    tuned.save_pretrained(str(folder), save_embedding_layers=bool(rows))
    return tuned


@torch.no_grad()
def assert_same_answers(folder, tuned):
    ids = tiny.prompt_ids()
    with spanwise.simulate("3xT4", ["peer-zeros"]) as rig:
        assert spanwise.plan(folder, gpus="all").findings == ()
        model, _ = spanwise.load(folder, gpus="all")
        torch.testing.assert_close(model(input_ids=ids).logits, tuned(input_ids=ids).logits)
        assert torch.equal(model.generate(input_ids=ids, **tiny.GREEDY), tuned.generate(input_ids=ids, **tiny.GREEDY))
        assert rig.peer_copies == 0


@pytest.mark.parametrize("method", METHODS)
def test_each_method(llama_folder, tmp_path, method):
    assert_same_answers(tmp_path, train(llama_folder, tmp_path, METHODS[method]()))


@pytest.mark.parametrize(
    "saved", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [260, 261]}], ids=str
)
@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens(tmp_path, tied, saved):
    base = tiny.save(tmp_path / "base", tiny.tiny_model(tie_word_embeddings=tied))
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    tokenizer.save_pretrained(tmp_path / "lora")
    assert_same_answers(tmp_path / "lora", train(base, tmp_path / "lora", lora(**saved), rows=262))


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(change(weights), path)


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


MISFITS = {
    "checkpoint-damaged.*lacks 1 weight": lambda f: rewrite(f, lambda weights: dict(list(weights.items())[1:])),
    "checkpoint-damaged.*no place for 32": lambda f: rewrite(
        f, lambda weights: {name.replace("layers", "blocks"): weight for name, weight in weights.items()}
    ),
    "checkpoint-damaged.*size mismatch": lambda folder: configure(folder, r=4),
    "checkpoint-damaged.*not found": lambda folder: configure(folder, target_modules=["c_attn"]),
    "model-unsupported.*adds layers": lambda folder: configure(folder, layer_replication=[[0, 8], [0, 2]]),
    "quantization.*changes its base": lambda folder: configure(folder, init_lora_weights="pissa"),
    "version-mismatch.*LORA9": lambda folder: configure(folder, peft_type="LORA9"),
}


@pytest.mark.parametrize("said", MISFITS)
def test_a_misfit_is_named_before_anything_loads(llama_folder, tmp_path, said):
    train(llama_folder, tmp_path, lora())
    MISFITS[said](tmp_path)
    with spanwise.simulate("T4") as rig, pytest.raises(spanwise.SpanwiseError, match=f"(?s){said}"):
        spanwise.load(llama_folder, adapter=tmp_path, quantize="4bit")
    assert rig.peak_memory == {0: 0}


@pytest.mark.parametrize("changes", [{"hidden_size": 48}, {"num_hidden_layers": 6}, {"num_hidden_layers": 9}], ids=str)
def test_an_adapter_of_another_base_model(llama_folder, tmp_path, changes):
    train(tiny.save(tmp_path / "other", tiny.tiny_model(**changes)), tmp_path / "lora", lora())
    [finding] = spanwise.plan(llama_folder, adapter=tmp_path / "lora", device_map="cpu").findings
    assert (finding.cause, finding.severity) == ("checkpoint-damaged", "error")


def test_what_nothing_reads_is_refused_unless_it_is_harmless(llama_folder, tmp_path):
    def findings(**options):
        found = spanwise.plan(llama_folder, adapter=tmp_path, device_map="cpu", **options).findings
        return [(finding.cause, finding.severity) for finding in found]

    train(llama_folder, tmp_path, lora())
    configure(tmp_path, use_gate=False, gates=[], merge_weights=True, lorap_lr_ratio=16.0, unsloth_fixed=True)
    spare = ("v_head.summary.weight", "base_model.model.model.layers.0.self_attn.rotary_emb.inv_freq")
    rewrite(tmp_path, lambda weights: weights | {name: torch.ones(4) for name in spare})
    assert findings() == []
    configure(tmp_path, use_gate=True)
    gate = "base_model.model.model.layers.0.self_attn.q_proj.lora_gate"
    rewrite(tmp_path, lambda weights: weights | {gate: torch.ones(8)})
    assert findings() == [("unread", "error")] * 2
    assert findings(ignore_unread=True) == [("unread", "warning")] * 2
    model, _ = spanwise.load(llama_folder, adapter=tmp_path, device_map="cpu", ignore_unread=True)
    assert list(model.peft_config) == ["default"]


@torch.no_grad()
def test_an_adapter_beside_the_weights_is_checked_as_any_other(llama_folder, tmp_path):
    folder = tiny.save(tmp_path / "both")
    tuned, ids = train(folder, folder, lora()), tiny.prompt_ids()
    model, _ = spanwise.load(folder, device_map="cpu")
    torch.testing.assert_close(model(input_ids=ids).logits, tuned(input_ids=ids).logits)
    train(llama_folder, tmp_path / "second", lora())
    with pytest.raises(spanwise.SpanwiseError, match="can't take another"):
        spanwise.plan(folder, adapter=tmp_path / "second")
    with spanwise.simulate("T4"), spanwise.protect():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "second", device_map="auto", adapter_name="mine")
        assert list(model.peft_config) == ["mine"]
        rewrite(tmp_path / "second", lambda weights: dict(list(weights.items())[1:]))
        with pytest.raises(spanwise.SpanwiseError, match="lacks 1 weight"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "second", device_map="auto")
