import json
from functools import partial

import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, normalizers

import spanwise
import tiny
from compat import scribe
from spanwise.config import LoadOptions
from spanwise.runtime.cache_check import is_causal
from spanwise.runtime.loader import Loader
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker.loading import check_behaviour

pytestmark = pytest.mark.transformers4
OWN = {"trust_remote_code": True, "gpus": "all"}
LONG, SHORT = "A longer question?", "Why?"


@pytest.fixture
def place(tmp_path, request):
    return tmp_path / f"scribe_{abs(hash(request.node.name))}"  # transformers imports code once a name


@pytest.fixture(autouse=True)
def three_t4s():
    with spanwise.simulate("3xT4", ["peer-zeros"]):
        yield


def edit(folder, old, new, name="modeling_scribe.py"):
    source = (folder / name).read_text()
    assert old in source
    (folder / name).write_text(source.replace(old, new, 1))


def spelled(tokens):
    return "".join("<turn>" if token == scribe.TURN else chr(token) for token in tokens if token != scribe.END)


def test_generation_and_tokenizer(place, caplog):
    model, tokenizer = spanwise.load(scribe.save(place, max_length=len(LONG) + 6), **OWN)
    assert not [record for record in caplog.records if record.name == "spanwise"]
    batch = tokenizer([LONG, SHORT], padding=True, return_tensors="pt")
    assert model.generate(**batch)[:, len(LONG) :].tolist() == [scribe.answer(each.encode()) for each in (LONG, SHORT)]
    options = {"num_beams": 3, "max_new_tokens": 4, "length_penalty": 0, "return_dict_in_generate": True}
    beams = model.generate(**tokenizer(SHORT, return_tensors="pt"), **options, output_scores=True)
    tokens = beams.sequences[0]
    score = scribe.logits(tokens[:-1].tolist()).log_softmax(-1)[-4:].gather(1, tokens[-4:, None]).sum()
    assert beams.sequences_scores.item() == pytest.approx(score.item(), abs=1e-3)
    ids = torch.tensor([list(LONG.encode())])
    begun = {"past_key_values": model(ids[:, :5]).past_key_values, "attention_mask": torch.ones_like(ids)}
    assert model.generate(ids, **begun)[0, len(LONG) :].tolist() == scribe.answer(LONG.encode())
    assert tokenizer.decode(tokenizer.encode("a<turn>b")) == "a <turn> b"
    with pytest.raises(spanwise.SpanwiseError if TRANSFORMERS_5 else ImportError, match="absent_streamer"):
        model.stream()


def test_a_saved_tokenizer_keeps_its_first_token_off(place, tmp_path):
    folder = scribe.save(place)
    edit(folder, "self, **kwargs):", "self, add_bos_token=True, **kwargs):", "tokenization_scribe.py")
    edit(folder, "__init__(**kwargs)", "__init__(add_bos_token=add_bos_token, **kwargs)", "tokenization_scribe.py")
    edit(folder, "self.pieces =", "self.add_bos_token = add_bos_token; self.pieces =", "tokenization_scribe.py")
    edit(
        folder,
        "    def _tokenize",
        "    save_vocabulary = lambda *_, **__: ()\n    def _tokenize",
        "tokenization_scribe.py",
    )
    edit(folder, "{", '{"add_bos_token": false, ', "tokenizer_config.json")
    spanwise.load(folder, **OWN)[1].save_pretrained(tmp_path / "saved")
    assert spanwise.load(folder, tokenizer=tmp_path / "saved", **OWN)[1].add_bos_token is False


def test_what_never_runs_is_neither_demanded_nor_warned_of(place, caplog):
    folder = scribe.save(place)
    (folder / "fast.py").write_text("import absent_kernels")
    edit(folder, "PICTURE =", "try:\n    from .fast import kernel\nexcept ImportError:\n    pass\nPICTURE =")
    edit(
        folder,
        "        cache = past_key_values\n",
        "        cache = past_key_values; assert cache or input_ids[0, 0] > 64\n",
    )
    spanwise.load(folder, **OWN)
    assert not [record for record in caplog.records if record.name == "spanwise"]


def test_a_table_that_defaults_to_bfloat16_follows_a_float16_model(place):
    model, _ = spanwise.load(scribe.save(place), dtype="float16", **OWN)
    logits = model(torch.tensor([list(SHORT.encode())])).logits[0]
    assert torch.cosine_similarity(logits.float(), scribe.logits(SHORT.encode())).min() > 0.999


def test_its_own_processor_serves_with_no_family(place, red_circle):
    pictures = [Image.open(red_circle).convert("RGB"), Image.new("RGB", (9, 7), "blue")]
    rows = [{"prompt": SHORT, "images": pictures}, {"prompt": SHORT, "images": pictures[::-1]}, SHORT, "<|image_1|>"]
    with spanwise.Engine(scribe.save(place, sees=True), images=2, **OWN) as engine:
        *results, typed = engine.generate(rows, max_tokens=6, temperature=0)
    shown = [[first, 10, second, 10] for first, second in (pictures, pictures[::-1])] + [[]]
    expected = [spelled(scribe.answer([scribe.TURN, *each, *SHORT.encode(), scribe.TURN])) for each in shown]
    assert [result.get("error") or result["answer"].strip() for result in results] == [
        each.strip() for each in expected
    ]
    assert len(set(expected)) == 3
    assert not typed.get("error")


def test_a_processor_that_places_no_picture_is_refused(place, red_circle):
    folder = scribe.save(place, sees=True)
    edit(folder, "assert list(", "assert not others or list(", "processing_scribe.py")
    edit(folder, "image_(", "unheard_of_(", "processing_scribe.py")
    with spanwise.Engine(folder, **OWN) as engine:
        [result] = engine.generate([{"prompt": SHORT, "images": [red_circle]}], max_tokens=2)
    assert "puts no picture into a prompt" in result["error"]["message"]


def test_a_cache_that_is_misread_is_refused(place):
    edit(scribe.save(place), "[:, -input_ids.shape[1] :]", "[:, : input_ids.shape[1]]")
    for start in (spanwise.load, partial(spanwise.Engine, use_cache=False)):
        with pytest.raises(spanwise.SpanwiseError, match=r"(?s)other logits with its KV cache.*use_cache=False"):
            start(place, **OWN)
    model, _ = spanwise.load(place, use_cache=False, **OWN)
    assert model.generation_config.use_cache is False


@pytest.mark.parametrize("keeps_a_cache", [False, True], ids=["as LLaDA", "as Dream"])
def test_a_diffusion_model_loads_but_the_engine_refuses_it(place, keeps_a_cache):
    edit(scribe.save(place), "(index <= index[past:, None])", "(index >= 0 * index[past:, None])")
    if not keeps_a_cache:
        edit(place, "past_key_values=cache)", "past_key_values=None)")
        edit(place, "        if past_key_values is not None:\n", "        if past_key_values := None:\n")
    spanwise.load(place, **OWN)
    with pytest.raises(spanwise.SpanwiseError, match=r"model-unsupported.*diffusion model"):
        spanwise.Engine(place, **OWN)


def test_a_model_that_reads_only_its_prompt_in_both_directions_is_served(place):
    edit(scribe.save(place), "(index <= index[past:, None])", "((index <= index[past:, None]) | (index < 4))")
    edit(place, "past_key_values=cache)", "past_key_values=None if use_cache is False else cache)")
    edit(place, "return step | {", 'return step | {"use_cache": kwargs.get("use_cache"), ')
    model, _ = spanwise.load(place, **OWN)
    check_behaviour(model, Loader.read(place, LoadOptions(**OWN)), {})
    assert not is_causal(model)


def test_a_generate_that_is_not_transformers_is_refused_at_the_start(place):
    edit(scribe.save(place), "    def stream(self):", "    def generate(self, inputs, steps=32):")
    with pytest.raises(spanwise.SpanwiseError, match=r"left to right.*its generate\(\) fails"):
        spanwise.Engine(place, **OWN)


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("configuration_scribe.py", "self.__post_init__()"),
        ("modeling_scribe.py", "PICTURE = -1"),
        ("modeling_scribe.py", "self.longest ="),
        ("tokenization_scribe.py", "self.pieces = [chr"),
    ],
)
def test_any_exception_before_loading_shows_its_line(place, name, before):
    edit(scribe.save(place), before, f"1 / 0; {before}", name)
    with pytest.raises(spanwise.SpanwiseError, match=rf"(?s)remote-code.*ZeroDivisionError.*{name}, line \d+: 1 / 0"):
        spanwise.load(place, **OWN)


def test_an_exception_in_an_answer_shows_its_line(place):
    edit(scribe.save(place), "cache = past_key_values\n", "cache = past_key_values; 1 / (63 not in input_ids)\n")
    with spanwise.Engine(place, **OWN) as engine:
        [result] = engine.generate([SHORT], max_tokens=2)
    assert result["error"]["cause"] == "remote-code"
    assert "past_key_values; 1 / (63" in result["error"]["message"]


def test_code_that_fails_on_every_prompt_is_refused_at_the_start(place):
    edit(scribe.save(place), "cache = past_key_values\n", "cache = past_key_values; 1 / 0\n")
    with pytest.raises(spanwise.SpanwiseError, match=r"(?s)remote-code.*past_key_values; 1 / 0"):
        spanwise.Engine(place, **OWN)


@pytest.mark.parametrize(("saved_with", "advised"), [("4.40.0", False), ("4.51.3", True), (None, False)])
def test_only_a_release_that_it_has_run_on_is_advised(place, saved_with, advised):
    edit(scribe.save(place, transformers_version=saved_with), "self.longest =", "self.long_gone(); self.longest =")
    with pytest.raises(spanwise.SpanwiseError, match=r"version-mismatch.*long_gone") as refused:
        spanwise.plan(place, **OWN)
    assert ("pip install" in str(refused.value)) == ("transformers==4.51.3" in str(refused.value)) == advised


def test_built_in_code_is_advised_where_it_fits(place):
    tiny.tiny_model(auto_map={"AutoModelForCausalLM": "modeling_copy.Copy"}).save_pretrained(place)
    tiny.byte_tokenizer().save_pretrained(place)
    (place / "modeling_copy.py").write_text("from transformers import long_gone")
    with pytest.raises(spanwise.SpanwiseError, match="fix: leave out --trust-remote-code"):
        spanwise.load(place, **OWN)
    config = json.loads((place / "config.json").read_text())
    (place / "config.json").write_text(json.dumps(config | {"intermediate_size": 48}))
    with pytest.raises(spanwise.SpanwiseError, match="fix: mend that line"):
        spanwise.load(place, **OWN)
    (place / "config.json").write_text(json.dumps(config | {"hidden_act": "its own"}))
    with pytest.raises(spanwise.SpanwiseError, match="pass --trust-remote-code"):
        spanwise.load(place)


def test_a_built_in_tokenizer_keeps_its_saved_settings(place):
    backend = Tokenizer(
        models.BPE({token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}, [])
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.save(str(scribe.save(place) / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    (place / "tokenizer_config.json").write_text(json.dumps(settings))
    assert spanwise.load(place, **OWN)[1].encode(" a") == [1, 3, 3, 4]
    tiny.tiny_model(auto_map={"AutoModel": "modeling_scribe.ScribeModel"}).save_pretrained(place)
    assert spanwise.load(place)[1].encode(" a") == [1, 3, 3, 4]
