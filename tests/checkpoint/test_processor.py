"""A tokenizer splits text as its own tokenizer.json says, whichever class its settings name."""

import json
import pickle

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions

pytestmark = pytest.mark.transformers4


def test_rules_that_gpt2_s_class_lacks(tmp_path):
    """SmolLM2 and StarCoder2 split off each digit first."""
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "12", "ĊĊ", "<|endoftext|>"]
    own = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("1", "2"), ("Ċ", "Ċ")]))
    rules = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    own.normalizer, own.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(rules)
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    transformers.GPT2Config().save_pretrained(tmp_path)
    tokenizer, text = read_checkpoint(tmp_path, LoadOptions()).processor, "a\n\n12. e\u0301"
    assert tokenizer.encode(text) == pickle.loads(pickle.dumps(tokenizer)).encode(text) == own.encode(text).ids
