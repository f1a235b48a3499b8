"""One of transformers' recurrent layers by itself, on the engine's KV cache, with or without the fused kernels."""

from copy import deepcopy
from importlib import import_module

import torch
from transformers import AutoConfig

from spanwise import verify
from spanwise.engine.batch import CacheLocation, CacheSize
from spanwise.utils.scoped import scoped_value
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import DynamicCacheSpec, KVCache, LayerSpec
from spanwise.worker.cache.views import current_view, view_of
from spanwise.worker.recurrence import fuse_recurrences
from spanwise.worker.replacements import Replacements


def gated_delta(key_heads, heads, key_size, value_size):
    sizes = {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
    sizes |= {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size}
    return "qwen3_5_text", "qwen3_5", "Qwen3_5GatedDeltaNet", sizes


def kimi_delta(heads, size):
    return (
        "kimi_linear",
        "kimi_linear",
        "KimiLinearDeltaAttention",
        {"linear_num_heads": heads, "linear_head_dim": size},
    )


def mamba(channels, size):
    return "mamba", "mamba", "MambaMixer", {"expand": channels // WIDTH, "state_size": size}


def mamba2(heads, head_size, size, groups):
    sizes = {"num_heads": heads, "head_dim": head_size, "state_size": size, "n_groups": groups}
    return "mamba2", "mamba2", "Mamba2Mixer", sizes | {"expand": heads * head_size // WIDTH, "chunk_size": 16}


WIDTH = 8  # of the hidden state, which the kernels never see
# Sizes that leave tiles, warps and vectors partly empty.
SMALL = {
    "gated delta": gated_delta(2, 4, 20, 36),
    "Kimi delta": kimi_delta(2, 40),
    "Mamba": mamba(24, 5),
    "Mamba 2": mamba2(4, 6, 20, 2),
}
REAL = {
    "Qwen3.5 27B": gated_delta(16, 48, 128, 128),
    "OLMo Hybrid": gated_delta(30, 30, 96, 192),
    "Kimi Linear": kimi_delta(32, 128),
    "Jamba": mamba(8192, 16),
    "Nemotron-H": mamba2(128, 64, 128, 8),
}


def build(model_type, folder, name, sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, hidden_size=WIDTH, num_attention_heads=1, num_key_value_heads=1, **sizes)
    layer = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config, 0)
    for key, weight in layer.requires_grad_(False).named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.5
        weight.normal_(-2 * key.endswith("A_log"), spread)  # a slow decay, so that the state matters
    return layer.eval()


class CachedLayer:
    def __init__(self, layer, is_fused, slots=4):
        from transformers.cache_utils import LinearAttentionLayer

        self.layer, self.replacements = deepcopy(layer), Replacements(is_fused)
        self.kv_cache = KVCache(DynamicCacheSpec((LayerSpec(LinearAttentionLayer, None, 1),)), CacheSize({}, slots))
        fuse_recurrences(self.layer, self.replacements)

    def view(self, count, sources, targets):
        """Without `sources`, the rows are at their start. A decode step runs as it would be recorded for a graph."""
        slots = zip(sources or targets, targets, strict=True)
        rows = tuple(CacheLocation(int(bool(sources)), {}, {}, *each) for each in slots)
        return view_of(self.kv_cache, AttentionMetadata(rows, count, is_captured=count == 1 and bool(sources)))

    def verify(self, hidden, slots):
        """A step with drafts, as in a graph. A row has a slot for each token, and goes on from the first."""
        rows = tuple(CacheLocation(1, {}, {}, own[0], own[-1], tuple(own[:-1])) for own in slots)
        metadata = AttentionMetadata(rows, hidden.shape[1], verifies=True, is_captured=True)
        return self.run(hidden, view_of(self.kv_cache, metadata))

    def step(self, hidden, sources, targets):
        return self.run(hidden, self.view(hidden.shape[1], sources, targets))

    @torch.inference_mode()
    def run(self, hidden, view):
        with scoped_value(current_view, view):
            outputs = self.layer(hidden, cache=view)
        view.end_step()
        return outputs


def assert_drafts_leave_each_state(layer, is_fused=True):
    """A padded step with three draft tokens, against four decode steps of the layer's own code."""
    weight, slots = layer.conv1d.weight, [[0, 2, 4, 6], [1, 7, 5, 3], [0, 2, 4, 6]]
    plain, verifying = (CachedLayer(layer, each, slots=8) for each in (False, is_fused))
    prompts, hidden = torch.randn(2, 2, WIDTH).to(weight), torch.randn(2, 4, WIDTH)[[0, 1, 0]].to(weight)
    for each in plain, verifying:
        each.step(prompts, None, [0, 1])
    columns = [*zip(*slots, strict=True)]
    expected = torch.cat([*map(plain.step, hidden.split(1, dim=1), [columns[0], *columns], columns)], dim=1)
    assert verify.matches(verifying.verify(hidden, slots), expected, weight.dtype)
    for name, states in plain.kv_cache.states.items():
        assert verify.matches(verifying.kv_cache.states[name], states, weight.dtype), name


def assert_fused_matches_plain(layer, tokens=37):
    """A prompt in two chunks that leave a snapshot, and a decode step that is padded as a graph's is."""
    weight, (plain, fused) = layer.conv1d.weight, (CachedLayer(layer, is_fused) for is_fused in (False, True))
    steps = [(tokens, None, [1, 0]), (3, [1], [3]), (1, [3, 0, 1, 0], [3, 2, 1, 2]), (1, [2, 3], [2, 3])]
    for count, sources, targets in steps:
        hidden = torch.randn(4, count, WIDTH)[targets].to(weight)
        expected, actual = (each.step(hidden, sources, targets) for each in (plain, fused))
        assert verify.matches(actual, expected, weight.dtype), (count, verify.relative_error(actual, expected))
    assert not fused.replacements.verifier.take_notes() and len(fused.replacements.in_use) >= 2
    for name, states in plain.kv_cache.states.items():
        assert verify.matches(fused.kv_cache.states[name], states, weight.dtype), name
