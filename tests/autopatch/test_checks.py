"""A load that would give wrong answers stops a protected script, by every route. What the script means still loads."""

import json
import shutil

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM, pipeline

import spanwise
import tiny
from checkpoint import test_gguf
from compat import scribe

pytestmark = pytest.mark.transformers4
either_route = pytest.mark.parametrize("options", [{}, {"device_map": "cpu"}], ids=["plain", "planned"])
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


@pytest.fixture(autouse=True)
def protected():
    with spanwise.protect():
        yield


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "model", tiny.tiny_model(num_hidden_layers=2))


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def change(path, drop=(), **more):
    tensors = {name: tensor for name, tensor in load_file(path).items() if name not in drop}
    save_file(tensors | more, path, {"format": "pt"})


class Wider(LlamaForCausalLM):
    def __init__(self, config, width=2):
        super().__init__(config)
        self.model.projector = torch.nn.Linear(width, width)


ROUTES = {
    "plain": AutoModelForCausalLM.from_pretrained,
    "by its class": lambda folder: LlamaForCausalLM.from_pretrained(folder, use_safetensors=True),
    "on the CPU": lambda folder: AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"),
    "with a new head": lambda folder: AutoModelForSequenceClassification.from_pretrained(folder, device_map="auto"),
    "with a constructor's argument": lambda folder: Wider.from_pretrained(folder, 3),
    "pipeline": lambda folder: pipeline("text-generation", str(folder)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_damaged_files_are_refused(folder, route):
    path = folder / "model.safetensors"
    whole = path.read_bytes()
    for damage, message in (
        (zero_half, "zeros in place of weights"),
        (lambda path: change(path, ["model.norm.weight"]), "left random.*model.norm.weight"),
        (lambda path: change(path, **{"model.layers.1.self_attn.q_norm.weight": torch.ones(8)}), "unread.*q_norm"),
    ):
        damage(path)
        with pytest.raises(spanwise.SpanwiseError, match=message):
            ROUTES[route](folder)
        path.write_bytes(whole)
    ROUTES[route](folder)


@either_route
def test_a_shard_that_lacks_what_its_index_lists(tmp_path, options):
    shards = sorted(tiny.save(tmp_path, max_shard_size="150KB").glob("model-*"))
    change(shards[1], list(load_file(shards[1]))[:1])
    with pytest.raises(spanwise.SpanwiseError, match="left random"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def test_a_cached_model_from_the_hub(folder, tmp_path):
    repository, commit = tmp_path / "models--acme--tiny", "0" * 40
    shutil.copytree(folder, snapshot := repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    LlamaForCausalLM.from_pretrained("acme/tiny", cache_dir=tmp_path, local_files_only=True)
    zero_half(snapshot / "model.safetensors")
    with pytest.raises(spanwise.SpanwiseError, match="zeros in place of weights"):
        LlamaForCausalLM.from_pretrained("acme/tiny", cache_dir=tmp_path, local_files_only=True)


@either_route
def test_an_unread_setting_needs_the_override(folder, options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"final_logit_softcapping": 30.0}))
    with pytest.raises(spanwise.SpanwiseError, match="final_logit_softcapping"):
        AutoModelForCausalLM.from_pretrained(folder, **options)
    with spanwise.protect(ignore_unread=True):
        AutoModelForCausalLM.from_pretrained(folder, **options)


def test_a_plain_load_reads_the_rope_of_a_newer_config(tmp_path):
    model = tiny.tiny_model(rope_theta=50.0, num_hidden_layers=2)
    path = tiny.save(tmp_path, model) / "config.json"
    config = json.loads(path.read_text()) | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    path.write_text(json.dumps({name: value for name, value in config.items() if name != "rope_theta"}))
    loaded = LlamaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tiny.prompt_ids()).logits, model(tiny.prompt_ids()).logits)


def test_and_that_of_a_gguf_file(tmp_path):
    model = test_gguf.model_of(rope_scaling={"rope_type": "linear", "factor": 4.0})
    path = test_gguf.write(tmp_path, model, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0})
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    torch.testing.assert_close(loaded(tiny.prompt_ids()).logits, model(tiny.prompt_ids()).logits, rtol=1e-4, atol=1e-4)


@either_route
def test_what_a_script_adds_or_leaves_out_on_purpose(folder, tmp_path, options, caplog):
    classifier = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, **options)
    assert classifier(tiny.prompt_ids()).logits.shape == (1, 3)
    assert "random until they are trained: score.weight" in caplog.text
    assert Wider.from_pretrained(folder, **options).model.projector.in_features == 2
    assert len(AutoModel.from_pretrained(folder, num_hidden_layers=1, **options).layers) == 1

    transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).save_pretrained(bert := tmp_path / "bert")
    for kind in (AutoModel, AutoModelForSequenceClassification):
        assert kind.from_pretrained(bert, **options).base_model.pooler
    decoder = AutoModelForCausalLM.from_pretrained(bert, is_decoder=True, add_cross_attention=True, **options)
    assert decoder.bert.encoder.layer[0].crossattention

    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=50)
    transformers.T5ForConditionalGeneration(config).save_pretrained(t5 := tmp_path / "t5")
    assert transformers.T5ForQuestionAnswering.from_pretrained(t5, **options).qa_outputs
    assert transformers.T5EncoderModel.from_pretrained(t5, **options).encoder


@either_route
def test_a_head_that_would_answer_untrained_is_not_new(folder, tmp_path, options):
    AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(saved := tmp_path / "classifier")
    change(saved / "model.safetensors", ["score.weight"])
    for load, name in (
        (lambda: AutoModelForSequenceClassification.from_pretrained(saved, **options), "score"),
        (lambda: AutoModelForCausalLM.from_pretrained(saved, **options), "lm_head"),
        (lambda: pipeline("text-classification", str(folder), **options), "score"),
    ):
        with pytest.raises(spanwise.SpanwiseError, match=f"left random.*{name}"):
            load()


def test_the_checkpoint_s_tokenizer_is_not_the_script_s_concern(folder, caplog):
    (folder / "tokenizer.json").write_text("{")
    AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert "warning[" in caplog.text


def test_files_that_other_libraries_read(folder, tmp_path):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, r=16)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    expected = tuned(tiny.prompt_ids()).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(adapter)(tiny.prompt_ids()).logits, expected)
    with spanwise.protect(adapter=adapter):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(tiny.prompt_ids()).logits, expected)
    spanwise.protect()
    model = AutoModelForCausalLM.from_pretrained(folder)
    zero_half(adapter / "adapter_model.safetensors")
    with pytest.raises(spanwise.SpanwiseError, match="zeros in place of weights"):
        AutoModelForCausalLM.from_pretrained(adapter)
    zero_half(folder / "model.safetensors")
    for load in (
        lambda: accelerate.load_checkpoint_and_dispatch(model, str(folder)),
        lambda: model.load_adapter(str(adapter)),
        lambda: PeftModel.from_pretrained(model, adapter),
    ):
        with pytest.raises(spanwise.SpanwiseError, match="zeros in place of weights"):
            load()


@either_route
def test_own_code_that_misreads_its_cache(tmp_path, options):
    for path in scribe.save(folder := tmp_path / f"misreading_{len(options)}").glob("*.py"):
        path.write_text(path.read_text().replace("[:, -input_ids.shape[1] :]", "[:, : input_ids.shape[1]]"))
    with pytest.raises(spanwise.SpanwiseError, match="other logits with its KV cache"):
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, use_cache=False, **options)
    assert model.generation_config.use_cache is False
