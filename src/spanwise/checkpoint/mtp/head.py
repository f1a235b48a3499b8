"""The MTP head as a module, made of the model's own classes."""

import copy
import re
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spanwise.checkpoint.mtp.families import WIRINGS, Wiring


class MtpHead(nn.Module):
    """It has no embedding and no output layer, since it shares the model's. It isn't a part of the model's module tree.

    Its layer is numbered after the model's last, so its attention is one more layer of the model's KV cache.
    """

    base_model_prefix = None  # transformers' loader asks

    def __init__(self, model: Any) -> None:
        """`model` may be a skeleton. The head is built on the default device, and its experts are uninitialized."""
        from transformers.conversion_mapping import extract_weight_conversions_for_model

        super().__init__()
        decoder = model.get_decoder()
        self.wiring = wiring = WIRINGS[decoder.config.model_type]
        self.config = config = _with_head_layers(decoder.config, wiring)
        self.layer_index: int = decoder.config.num_hidden_layers
        # How transformers rearranges a layer's stored tensors, such as experts that are stored one by one.
        self.conversions = (
            extract_weight_conversions_for_model(decoder) or extract_weight_conversions_for_model(model) or []
        )
        self._keep_in_fp32_modules = model._keep_in_fp32_modules

        width, final_norm = config.hidden_size, getattr(decoder, wiring.final_norm)
        self.state_size: int = width * (config.hc_count if wiring.has_streams else 1)
        epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        norm_class = type(final_norm.hc_norm if wiring.has_streams else final_norm)
        self.embedding_norm = norm_class(width, eps=epsilon)
        if wiring.has_streams:
            self.hidden_norm = norm_class(self.state_size, group_size=width, eps=epsilon)
            self.embedding_projection = nn.Linear(width, width, bias=False)
            self.projection = nn.Linear(width, width, bias=False)
            self.norm = type(final_norm)(config, use_combine=False)
        else:
            self.hidden_norm = norm_class(width, eps=epsilon)
            self.projection = nn.Linear(2 * width, width, bias=False)
            self.norm = norm_class(width, eps=epsilon)
        numbers = range(self.layer_index, config.num_hidden_layers)
        self.layers = nn.ModuleList(type(decoder.layers[-1])(config, number) for number in numbers)
        in_float32 = model._get_dtype_plan(model.dtype)
        for name, weight in self.state_dict(keep_vars=True).items():
            is_kept = any(re.search(pattern, name) for pattern in in_float32)
            weight.data = weight.data.to(torch.float32 if is_kept else model.dtype)
        self.rotary_emb = type(decoder.rotary_emb)(config) if hasattr(decoder, "rotary_emb") else None
        self.eval()

    @classmethod
    def for_model(cls, model: Any) -> "MtpHead":
        """A head with random weights, as the model would initialize them."""
        head, decoder = cls(model), model.get_decoder()
        head.apply(decoder._init_weights)
        if head.wiring.borrows_norm:
            head.norm = getattr(decoder, head.wiring.final_norm)
        return head

    def name_of(self, stored_name: str) -> str:
        """Its name for a stored tensor, before `conversions`."""
        return self.wiring.name_in_head(stored_name, self.layer_index) or stored_name

    def tap(self, model: Any) -> tuple[nn.Module, Literal["input", "output"]]:
        """The module of the model whose first argument, or whose output, is the hidden state that the head takes."""
        return getattr(model.get_decoder(), self.wiring.final_norm), "input" if self.wiring.has_streams else "output"

    def forward(
        self,
        hidden: Tensor,
        embeds: Tensor,
        position_ids: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """For each token i: `hidden` is the state at token i-1, and `embeds` is the embedding of token i.

        `position_ids` are those of token i-1, as (batch, tokens), or for M-RoPE also with three or four rows of that.
        Returns the output layer's input for token i+1, and the `hidden` of the head's own next pass.
        """
        from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING

        state = self._combine(self.hidden_norm(hidden), self.embedding_norm(embeds))
        text_positions, positions = self._positions(position_ids)
        make_mask: Any = LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[self.wiring.attention]
        mask = make_mask(self.config, embeds, attention_mask, cache, layer_idx=self.layer_index)
        if self.rotary_emb is not None:
            kwargs["position_embeddings"] = self.rotary_emb(embeds, positions)
        for layer in self.layers:
            state = layer(state, attention_mask=mask, position_ids=text_positions, cache=cache, **kwargs)
            state = state[0] if isinstance(state, tuple) else state  # with its indexer's choice, for a next layer
        output = self.norm(state)
        return output, state if self.wiring.has_streams else output

    def _combine(self, hidden: Tensor, embeds: Tensor) -> Tensor:
        if not self.wiring.has_streams:
            return self.projection(torch.cat((embeds, hidden), -1))
        streams = self.projection(hidden.unflatten(-1, (-1, embeds.shape[-1])))
        return (streams + self.embedding_projection(embeds).unsqueeze(-2)).flatten(-2)

    def _positions(self, position_ids: Tensor) -> tuple[Tensor | None, Tensor]:
        """The places in the text if they are known, and the rotary positions. M-RoPE has three rows of those."""
        if not hasattr(self.rotary_emb, "mrope_section"):
            return position_ids, position_ids
        if position_ids.dim() == 2:
            return position_ids, position_ids.expand(3, -1, -1)
        return position_ids[0] if len(position_ids) != 3 else None, position_ids[-3:].expand(3, -1, -1)


def _with_head_layers(config: Any, wiring: Wiring) -> Any:
    """A copy of the language model's config, with the head's layers after the model's."""
    config, count = copy.deepcopy(config), config.num_hidden_layers
    for name, entries in wiring.layers.items():
        if (own := getattr(config, name, None)) is not None:
            setattr(config, name, [*own[:count], *entries])
    if config.num_hidden_layers == count:  # unless it is derived from such a list
        config.num_hidden_layers += 1
    config.update(dict(wiring.settings))
    return config
