"""`quantize` keeps an untied head in 8 bits, unless something would need its full size."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import spanwise
import tiny
from spanwise.config import LoadOptions
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.runtime.loader import Loader
from support import peaks

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:a quantized layer's weight")]
IDS = tiny.prompt_ids()


def load(folder, **options):
    return spanwise.load(folder, device_map="cpu", **options)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("untied"), tiny.tiny_model(num_hidden_layers=1, vocab_size=4096))


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_it_is_planned_and_saved_in_8_bits(folder, bits, tmp_path):
    model = load(folder, quantize=bits)
    assert model.lm_head.packing.bits == 8
    model.save_pretrained(tmp_path)
    assert torch.equal((again := load(tmp_path))(IDS).logits, model(IDS).logits)
    assert isinstance(again.lm_head, PackedLinear)
    plan, [(planned, peak)] = peaks.compare(folder, 16, hardware="T4", quantize=bits)
    assert peak <= planned
    assert plan.gpus[0].weights < 1.4 * model.get_input_embeddings().weight.nbytes


def test_a_tied_head_stays_the_embedding(tmp_path):
    tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=1, tie_word_embeddings=True))
    model = load(tmp_path, quantize="4bit")
    assert model.lm_head.weight is model.get_input_embeddings().weight


class NormalizingItsHead(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        hidden = self.model(input_ids).last_hidden_state
        return CausalLMOutput(logits=nn.functional.linear(hidden, nn.functional.normalize(self.lm_head.weight)))


def test_a_head_whose_weight_is_read_is_not_expanded_at_every_step(folder):
    options = LoadOptions.of(device_map="cpu", quantize="4bit", use_cache=False)
    model = Loader.prepare(folder, options, NormalizingItsHead).load()
    assert type(model.lm_head) is nn.Linear


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"modules_to_save": ["lm_head"]}, 4096), ({"target_modules": ["lm_head"]}, 4096), ({}, 4100)],
    ids=["replaced", "adapted", "resized"],
)
def test_an_adapter_that_brings_a_head(folder, settings, rows, tmp_path):
    model = load(folder, quantize="4bit")
    model.save_pretrained(tmp_path / "packed")
    if rows != 4096:
        model.resize_token_embeddings(rows, mean_resizing=False)
    tuned = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings))
    tuned(IDS, labels=IDS).loss.backward()
    torch.optim.SGD([each for each in tuned.parameters() if each.requires_grad], lr=0.1).step()
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=rows != 4096 or "auto")
    for base, options in ((folder, {"quantize": "4bit"}), (tmp_path / "packed", {})):
        again = load(base, adapter=tmp_path / "adapter", **options)
        torch.testing.assert_close(again(IDS).logits, tuned(IDS).logits)
        assert any(isinstance(each, PackedLinear) for each in again.lm_head.modules()) == ("target_modules" in settings)
