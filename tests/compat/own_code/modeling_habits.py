"""A small vision-language model with the habits of code that was written for transformers 4 and one big GPU."""

import torch
import xformers.ops
from flash_attn import flash_attn_func
from torch import nn
from torchvision.transforms.functional import to_tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import is_torch_fx_available  # noqa: F401

from .configuration_habits import HabitsConfig

HEADS, PATCHES = 4, 4


class EyeLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.mix(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        return x + self.out(xformers.ops.memory_efficient_attention(q, k, v).view(x.shape))


class TextLayer(nn.Module):
    def __init__(self, width, gain):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gain = gain
        self.register_buffer("waves", torch.arange(256.0)[:, None].mul(torch.arange(width) + 1).sin(), persistent=False)

    def forward(self, x, positions, past):
        q, k, v = self.mix(self.norm(x) + self.waves[positions].to(x.dtype)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        return x + self.gain * self.out(flash_attn_func(q, k, v, causal=True).flatten(2)), (k, v)


class HabitsModel(PreTrainedModel):
    config_class = HabitsConfig
    _no_split_modules = ["TextLayer"]  # noqa: RUF012 (EyeLayer is forgotten)
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        assert config.rope_scaling is None or config.rope_scaling["type"] == "linear"
        self.table = nn.Embedding(config.vocab_size, config.width, config.pad_token_id)
        self.patches = nn.Conv2d(3, config.width, 4, 4)
        self.eye = nn.ModuleList(EyeLayer(config.width) for _ in range(3))
        self.picture_mark = nn.Parameter(torch.randn(config.width))
        gains = [gain.item() for gain in torch.arange(config.depth) / 4 + 1]
        self.layers = nn.ModuleList(TextLayer(config.width, gain) for gain in gains)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def _init_weights(self, module):
        for weight in module.parameters(recurse=False):
            weight.data.normal_(std=0.3)

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head

    def forward(
        self, input_ids, images=None, token_type_ids=None, attention_mask=None, position_ids=None, past_key_values=None,
        use_cache=None, return_dict=None,
    ):  # fmt: skip
        x = self.table(input_ids)
        if images and past_key_values is None:
            seen = self.patches(torch.stack([pictures[0] for pictures in images])).flatten(2).mT
            for layer in self.eye:
                seen = layer(seen)
            x[token_type_ids == 1] = (seen + self.picture_mark).flatten(0, 1)
        positions = torch.arange(x.shape[1], device=x.device) if position_ids is None else position_ids
        cache = ()
        for index, layer in enumerate(self.layers):
            x, present = layer(x, positions, past_key_values[index] if past_key_values else None)
            cache += (present,)
        return CausalLMOutputWithPast(logits=self.head(x), past_key_values=cache)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        positions = attention_mask.cumsum(-1) - 1
        if past_key_values:
            input_ids, positions = input_ids[:, -1:], positions[:, -1:]
        pictures = {name: kwargs.get(name) for name in ("images", "token_type_ids")}
        return {"input_ids": input_ids, "position_ids": positions, "past_key_values": past_key_values, **pictures}

    def _update_model_kwargs_for_generation(self, outputs, model_kwargs, is_encoder_decoder=False):
        name, model_kwargs["past_key_values"] = self._extract_past_from_model_output(outputs)
        assert name == "past_key_values"
        model_kwargs["attention_mask"] = nn.functional.pad(model_kwargs["attention_mask"], (0, 1), value=1)
        return model_kwargs

    @staticmethod
    def _reorder_cache(past_key_values, beam_idx):
        return tuple(tuple(tensor[beam_idx] for tensor in layer) for layer in past_key_values)

    def build_conversation_input_ids(self, tokenizer, *, query, history=(), images=None):
        assert len(images or ()) <= 1
        text = tokenizer.encode("".join(f"Q: {q} A: {a}\n" for q, a in history) + f"Q: {query} A:")
        kinds = torch.tensor([1] * PATCHES * bool(images) + [0] * len(text))
        return {
            "input_ids": torch.tensor([0] * PATCHES * bool(images) + text),
            "token_type_ids": kinds,
            "attention_mask": torch.ones_like(kinds),
            "images": [to_tensor(image.resize((8, 8))) for image in images or ()],
        }

    def chat(self, tokenizer, image, query):
        built = self.build_conversation_input_ids(tokenizer, query=query, images=[image])
        images = [[built.pop("images")[0].to(self.dtype).cuda()]]
        inputs = {name: value[None].cuda() for name, value in built.items()}
        return self.generate(**inputs, images=images, max_new_tokens=6)[0, -6:].tolist()
