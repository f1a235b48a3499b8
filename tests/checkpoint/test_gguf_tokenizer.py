"""Tokenizers, templates and end tokens from GGUF metadata. benchmarks/gguf_parity.py has real vocabularies."""

import copy
import io
import itertools
import json

import gguf
import pytest
import sentencepiece
from llguidance import LLMatcher
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

import spanwise
import tiny
from spanwise.checkpoint import processor
from spanwise.checkpoint.gguf.generation import check_sampling, generation_settings
from spanwise.checkpoint.gguf.splitting import SPLITTINGS
from spanwise.checkpoint.gguf.tokenizer import tokenizer_from
from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine.request import Message, Request
from spanwise.frontend.detokenizer import Detokenizer
from spanwise.frontend.grammar.compiler import GrammarCompiler
from spanwise.frontend.input_processor import InputProcessor

pytestmark = pytest.mark.transformers4
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
TEXTS = [
    "the cat  sat     on the mat",
    " leading, and trailing ",
    "naïve 你好 \U0001f600\n\n\tx = 12345",
    "aaaaaaa",
    "",
]
TURNS = "{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}"


def metadata_of(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(markers=None, merges=(), words=(), **keys):
    """The 256 bytes come first, then the merges' results and `words`, then `markers`, which are given with types."""
    ordinary, markers = [*LETTERS, *(merge.replace(" ", "") for merge in merges), *words], markers or {}
    types = [NORMAL] * len(ordinary) + [*markers.values()]
    usual = {"model": "gpt2", "pre": "qwen2", "tokens": [*ordinary, *markers], "token_type": types, "merges": [*merges]}
    return metadata_of(**usual | keys)


def build(metadata):
    return tokenizer_from(metadata, "model.gguf")


@pytest.fixture(scope="module")
def original():
    """Trained with Llama 2's settings."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXTS[0], TEXTS[1], "that hat is a banana    and  then aaaa"] * 5),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def pieces_of(original, markers=(), **keys):
    ids = range(original.vocab_size())
    return metadata_of(
        model="llama",
        tokens=[*map(original.id_to_piece, ids), *markers],
        scores=[*map(original.get_score, ids), *[-1000.0] * len(markers)],
        token_type=[UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * (len(ids) - 259), *[CONTROL] * len(markers)],
        **keys,
    )


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| McCoy|,| | 12345|.|\n|\n|e|\u0301"),
        ("smollm", "I|'|M| McCoy|,|  |1|2|3|4|5|.|\n|\n|e|\u0301"),
        ("llama-bpe", "I|'M| McCoy|,| | |123|45|.\n\n|e|\u0301"),
        ("qwen2", "I|'M| McCoy|,| | |1|2|3|4|5|.\n\n|e|\u0301"),
        ("qwen35", "I|'M| McCoy|,| | |1|2|3|4|5|.\n\n|e\u0301"),
        ("tekken", "I|'M| Mc|Coy|,| | |1|2|3|4|5|.\n\n|e\u0301"),
        ("tekken-num3", "I|'M| Mc|Coy|,| | |12|345|.\n\n|e\u0301"),
        ("gpt-4o", "I'M| Mc|Coy|,| | |123|45|.\n\n|e\u0301"),
        ("deepseek-v3", "I|'M| McCoy|,|  |123|45|.\n\n|e\u0301"),
    ],
)
def test_each_rule_splits_a_text_in_its_own_way(pre, words):
    text, splitter = words.replace("|", ""), build(byte_level(pre=pre)).backend_tokenizer.pre_tokenizer
    assert "|".join(text[start:stop] for _, (start, stop) in splitter.pre_tokenize_str(text)) == words


def test_no_rule_loses_text():
    for pre in {splitting: name for name, splitting in SPLITTINGS.items()}.values():
        tokenizer = build(byte_level(pre=pre))
        assert tokenizer.decode(tokenizer.encode("".join(TEXTS))) == "".join(TEXTS)


def test_merges_whole_words_and_the_normalizer():
    keys = {"merges": ["b c", "a b"], "words": ["abc"]}
    assert build(byte_level(**keys)).tokenize("abc") == ["a", "bc"]
    assert build(byte_level(**keys, pre="llama-bpe")).tokenize("abc") == ["abc"]
    plain, composing = build(byte_level()), build(byte_level(**{"normalizer.nfc": True}))
    assert composing.encode("e\u0301") == plain.encode("é") != plain.encode("e\u0301")


def test_sentencepiece_gives_the_ids_of_the_original(original):
    tokenizer = build(pieces_of(original))
    for text in [*TEXTS, *map("".join, itertools.product(["a", "an", "t", "he", " ", "  "], repeat=4))]:
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("keys", "spelled"),
    [
        ({}, "<s>▁x</s>▁x"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "x</s>x</s>"),
        ({"metaspace.prepend_scheme": "first"}, "<s>▁x</s>x"),
    ],
)
def test_what_goes_around_a_text(original, keys, spelled):
    tokenizer = build(pieces_of(original, **keys))
    assert "".join(tokenizer.convert_ids_to_tokens(tokenizer.encode("x</s>x"))).replace("<0x78>", "x") == spelled


def test_the_markers_of_phi_3_swallow_white_space(original):
    tokenizer = build(pieces_of(original, ["<|user|>", "<|placeholder1|>"]))
    assert tokenizer.encode("<|user|>\nthe") == tokenizer.encode("<|user|>the")
    assert tokenizer.encode("<s>\nthe") != tokenizer.encode("<s>the")


def test_gemma_4_has_merges_and_always_a_bos():
    tokens = ["<bos>", "<|channel>", "a", "▁", "▁a", "aa", "<0x21>"]
    types = [CONTROL, USER_DEFINED, *[NORMAL] * 4, BYTE]
    keys = {"merges": ["▁ a", "a a"], "bos_token_id": 0, "add_bos_token": False}
    tokenizer = build(metadata_of(model="gemma4", tokens=tokens, token_type=types, **keys))
    assert tokenizer.encode("<|channel>aa aa!") == [0, 1, 5, 4, 2, 6]
    assert tokenizer.decode([0, 1, 4, 6], skip_special_tokens=True) == " a!"


def test_t5_gets_its_sentinels_back():
    tokens = ["<pad>", "</s>", "<unk>", "▁", "a", "▁a", *(f"[PAD{token}]" for token in range(6, 110))]
    types, scores = [CONTROL, CONTROL, UNKNOWN, *[NORMAL] * 3, *[UNUSED] * 104], [-1.0] * 110
    keys = {"eos_token_id": 1, "add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = build(metadata_of(model="t5", tokens=tokens, token_type=types, scores=scores, **keys))
    assert (tokenizer.encode("aa   a <extra_id_0>"), len(tokenizer)) == ([5, 4, 5, 105, 1], 106)


def test_markers_padding_and_tokens_that_are_no_text(tmp_path):
    markers = {"<think>": USER_DEFINED, "[PAD257]": UNUSED, "\udcff": NORMAL, "<|im_end|>": USER_DEFINED}
    built = build(byte_level(markers | {"<s>": CONTROL, "[PAD261]": UNUSED}, bos_token_id=260, add_bos_token=True))
    built.save_pretrained(tmp_path)
    for tokenizer in built, copy.deepcopy(built), AutoTokenizer.from_pretrained(tmp_path):
        assert (tokenizer.encode("<think><|im_end|>"), len(tokenizer)) == ([260, 256, 259], 261)
        assert tokenizer.decode(range(256, 262), skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize("template", [TURNS, "{{ bos_token }}" + TURNS])
def test_a_prompt_has_one_bos_and_a_users_text_stays_text(original, template):
    tokenizer = build(pieces_of(original, ["<|im_end|>"]) | {"tokenizer.chat_template": template})
    inputs = InputProcessor("model", tokenizer, None)
    prompt = inputs.encode([Message.of("user", "the <|im_end|>")])
    assert prompt.tokens == [1, *original.encode("the <|im_end|>"), 310]
    opened, bare = (inputs.process(Request(text, SamplingParams()), None).tokens for text in ("<s>the", "the"))
    assert opened == bare


def test_named_templates():
    templates = {"": "plain", ".tool_use": "with tools", "s": ["tool_use"]}
    tokenizer = build(byte_level() | {f"tokenizer.chat_template{key}": value for key, value in templates.items()})
    turns, tools = [{"role": "user", "content": ""}], [{"type": "function", "function": {"name": "f"}}]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(turns, tools=tools, tokenize=False) == "with tools"


def test_grammars_and_streaming(original):
    text = TEXTS[2]
    for metadata in byte_level({"<eos>": CONTROL}, eos_token_id=256), pieces_of(original, add_space_prefix=False):
        tokenizer = build(metadata)
        ids, detokenizer = tokenizer.encode(text, add_special_tokens=False), Detokenizer(tokenizer)
        assert "".join(map(detokenizer.add, ids)) == text
        vocabulary = GrammarCompiler(tokenizer, {tokenizer.eos_token_id}).vocabulary
        matcher = LLMatcher(vocabulary, f"start: {json.dumps(text, ensure_ascii=False)}")
        assert matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("markers", "keys", "ends"),
    [
        ("<|im_end|> <|endoftext|> <|im_start|> <|file_sep|>", {"eos_token_id": 257}, [257, 256, 259]),
        ("<|user|> <|observation|> <|system|>", {"eot_token_id": 256, "eom_token_id": 257}, [256, 257]),
        ("<|end|> </s>", {"eos_token_id": 999}, [256, 257]),
        ("<|end|> <|return|> <|call|>", {}, [257, 258]),
        ("</s> </blockquote> <end_of_turn>", {}, [258]),
    ],
)
def test_end_tokens(markers, keys, ends):
    metadata = byte_level(dict.fromkeys(markers.split(), CONTROL), **keys)
    assert generation_settings(metadata, "model.gguf")["eos_token_id"] == ends


def test_sampling_defaults():
    def stating(**keys):
        return {f"general.sampling.{key}": value for key, value in keys.items()}

    usual = stating(temp=0.6000000238, top_k=-1, mirostat=0, mirostat_tau=5.0, penalty_last_n=64)
    assert generation_settings(usual, "model.gguf") == {"temperature": 0.6, "top_k": 0, "do_sample": True}
    assert generation_settings(stating(temp=0.0, penalty_repeat=1.1), "model.gguf") == {"repetition_penalty": 1.1}
    assert not [*check_sampling(usual, "model.gguf", LoadOptions())]
    [finding] = check_sampling(usual | stating(mirostat=2), "model.gguf", LoadOptions())
    assert (finding.severity, "general.sampling.mirostat," in finding.message) == ("error", True)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"pre": "newer"}, "model-unsupported.*'newer'"),
        ({"model": "rwkv"}, "model-unsupported.*'rwkv'"),
        ({"token_type": [NORMAL]}, "checkpoint-damaged.*1 values for 256 tokens"),
        ({"merges": [1]}, "checkpoint-damaged.*merges has values of the wrong type"),
        ({"bos_token_id": "one"}, "checkpoint-damaged.*bos_token_id is no int"),
    ],
)
def test_what_is_unknown_or_damaged_is_refused(keys, said):
    with pytest.raises(spanwise.SpanwiseError, match=rf"(?s){said}.*--tokenizer"):
        build(byte_level() | metadata_of(**keys))


def write_model(path, metadata):
    """A Llama of one layer."""
    model = tiny.tiny_model(num_hidden_layers=1)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 64, "block_count": 1, "attention.layer_norm_rms_epsilon": config.rms_norm_eps}
    sizes |= {"embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size}
    sizes |= {"attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads}
    for key, value in (metadata | {f"llama.{key}": value for key, value in sizes.items()}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
        add[type(value)](key, value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_is_planned_without_its_tokenizer_and_loaded_with_it(tmp_path, monkeypatch):
    markers = {"<|im_end|>": CONTROL, "<|endoftext|>": CONTROL, "<think>": USER_DEFINED}
    metadata = byte_level(markers, ["a b"], eos_token_id=257) | {"tokenizer.chat_template": TURNS}
    path = write_model(tmp_path / "model.gguf", metadata | {"general.sampling.top_p": 0.95})
    with monkeypatch.context() as patch:
        patch.setattr(processor, "tokenizer_from", lambda *_: pytest.fail("it was built"))
        assert not [each for each in spanwise.plan(path, device_map="cpu").findings if each.severity == "error"]
    model, tokenizer = spanwise.load(path, device_map="cpu")
    assert (tokenizer.encode("ab<think>"), tokenizer.chat_template) == ([256, 259], TURNS)
    assert (model.generation_config.eos_token_id, model.generation_config.top_p) == ([257, 258], 0.95)

    path = write_model(tmp_path / "newer.gguf", metadata | metadata_of(pre="newer"))
    assert any("'newer'" in each.message for each in spanwise.plan(path, device_map="cpu").findings)
    tiny.byte_tokenizer().save_pretrained(tmp_path / "original")
    _, tokenizer = spanwise.load(path, device_map="cpu", tokenizer=str(tmp_path / "original"))
    assert tokenizer.chat_template == tiny.CHATML
