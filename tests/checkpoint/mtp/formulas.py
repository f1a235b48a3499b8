"""Each family's MTP head in plain torch, on the tensors as its makers name them. Nothing here comes from Spanwise.

A formula takes the stored tensors, the hidden states and the embeddings of one sequence. It returns the output layer's
input and the state for the head's next pass. The sizes are those of `support.mtp.SETTINGS`, where a sparse attention's
indexer has room for every token.
"""

from functools import partial

import torch
from torch.nn.functional import silu

LAYERS, HEADS, CHOSEN = 2, 4, 2  # of the model; of attention; experts for each token


class Under:
    """The tensors whose names have a prefix. Calling it applies one of them as a linear layer."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __truediv__(self, name):
        return Under(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def __contains__(self, name):
        return self.prefix + name in self.tensors

    def __call__(self, name, x):
        return x @ self[f"{name}.weight"].T


def rms(w, name, x, offset=0.0, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + w[f"{name}.weight"].view(-1, x.shape[-1]))


zero_centred = partial(rms, offset=1.0)
rms_5 = partial(rms, eps=1e-5)


def rotate(x, width, theta=1e4, in_pairs=False, positions=None):
    """RoPE on the first `width` features of (tokens, heads, features). `positions` may differ between frequencies."""
    positions = torch.arange(len(x))[:, None] if positions is None else positions
    angles = (positions * theta ** (-torch.arange(0, width, 2) / width))[:, None]
    first, second = (x[..., :width:2], x[..., 1:width:2]) if in_pairs else x[..., :width].chunk(2, -1)
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.cat((*turned, x[..., width:]), -1)


def attend(q, k, v):
    k, v = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(torch.ones(len(q), len(q)).triu(1).bool(), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


def gated_attention(w, x, positions=None):
    q, gate = w("q_proj", x).view(len(x), HEADS, -1).chunk(2, -1)
    k, v = (w(name, x).view(len(x), 2, -1) for name in ("k_proj", "v_proj"))
    q, k = (rotate(zero_centred(w, name, y), 8, positions=positions) for name, y in (("q_norm", q), ("k_norm", k)))
    return w("o_proj", attend(q, k, v) * gate.flatten(1).sigmoid())


def plain_attention(w, x, rope):
    q, k, v = (w(f"{name}_proj", x).view(len(x), -1, 8) for name in "qkv")
    if "q_norm.weight" in w:
        q, k = rms_5(w, "q_norm", q), rms_5(w, "k_norm", k)
    return w("o_proj", attend(rope(q), rope(k), v))


def latent_attention(w, x):
    q = w("q_b_proj", rms(w, "q_a_layernorm", w("q_a_proj", x))).view(len(x), HEADS, -1)
    latent, rotary_key = w("kv_a_proj_with_mqa", x).split((32, 8), -1)
    k, v = w("kv_b_proj", rms(w, "kv_a_layernorm", latent)).view(len(x), HEADS, -1).chunk(2, -1)
    q = torch.cat((q[..., :8], rotate(q[..., 8:], 8, in_pairs=True)), -1)
    k = torch.cat((k, rotate(rotary_key[:, None], 8, in_pairs=True).expand(-1, HEADS, -1)), -1)
    return w("o_proj", attend(q, k, v))


def mlp(w, x):
    if "gate_up_proj.weight" in w:
        gate, up = w("gate_up_proj", x).chunk(2, -1)
        return w("down_proj", silu(gate) * up)
    if "gate_proj.weight" in w:
        return w("down_proj", silu(w("gate_proj", x)) * w("up_proj", x))
    return w("down_proj", w("up_proj", x).relu().square())


def routed(w, x, scores, bias=0.0):
    weights = scores * torch.zeros_like(scores).scatter(-1, (scores + bias).topk(CHOSEN).indices, 1.0)
    weights = weights / weights.sum(-1, keepdim=True)
    return sum(weights[:, [number]] * mlp(w / f"experts.{number}", x) for number in range(scores.shape[-1]))


def qwen_experts(w, x):
    return routed(w, x, w("gate", x).softmax(-1)) + w("shared_expert_gate", x).sigmoid() * mlp(w / "shared_expert", x)


def deepseek_experts(w, x, factor):
    chosen = routed(w, x, w("gate", x).sigmoid(), w["gate.e_score_correction_bias"])
    return factor * chosen + mlp(w / "shared_experts", x)


def hunyuan_experts(w, x):
    return 2.826 * routed(w, x, w("router.gate", x).sigmoid(), w["expert_bias"]) + mlp(w / "shared_mlp", x)


def block(w, x, norm, attention, feed_forward):
    x = x + attention(w / "self_attn", norm(w, "input_layernorm", x))
    return x + feed_forward(w / "mlp", norm(w, "post_attention_layernorm", x))


def qwen3(tensors, hidden, embeds, feed_forward=mlp, positions=None):
    w = Under(tensors, "mtp.")
    both = zero_centred(w, "pre_fc_norm_embedding", embeds), zero_centred(w, "pre_fc_norm_hidden", hidden)
    attention = partial(gated_attention, positions=positions)
    x = block(w / "layers.0", w("fc", torch.cat(both, -1)), zero_centred, attention, feed_forward)
    return (zero_centred(w, "norm", x),) * 2


def mix(w, streams):
    """The input of a part of a block, and the share of its output that each stream gets."""
    normed, count = zero_centred(w, "hc_norm", streams).flatten(1), streams.shape[1]
    gates = w("input_mix_weight_up", silu(w("input_mix_weight_down", normed) / count)).sigmoid()
    shares = 2 * (w("block_inject_weight", normed) / count).sigmoid() if "block_inject_weight.weight" in w else None
    return (gates * normed).view_as(streams).mean(1), shares


def qwen4(tensors, hidden, embeds, feed_forward=mlp):
    w, layer = Under(tensors, "mtp."), Under(tensors, "mtp.layers.0.")
    streams = w("fc_hidden", zero_centred(w, "pre_fc_norm_hidden", hidden.view(len(hidden), -1, embeds.shape[-1])))
    streams = streams + w("fc_embedding", zero_centred(w, "pre_fc_norm_embedding", embeds))[:, None]
    for connection, name, part in (("attn", "self_attn", gated_attention), ("mlp", "mlp", feed_forward)):
        x, shares = mix(layer / f"{connection}_hyper_connection", streams)
        streams = streams + shares[..., None] * part(layer / name, x)[:, None]
    return mix(w / "hyper_connection_mixer", streams)[0], streams.flatten(1)


def deepseek(tensors, hidden, embeds, norm, attention, feed_forward, last="shared_head.norm", model="model"):
    w = Under(tensors, f"{model}.layers.{LAYERS}.")
    x = w("eh_proj", torch.cat((norm(w, "enorm", embeds), norm(w, "hnorm", hidden)), -1))
    return (norm(w, last, block(w, x, norm, attention, feed_forward)),) * 2


def ernie(tensors, hidden, embeds):
    w = Under(tensors, "model.")
    x = w(
        "mtp_linear_proj.0", torch.cat((rms_5(w, "mtp_emb_norm.0", embeds), rms_5(w, "mtp_hidden_norm.0", hidden)), -1)
    )
    attention = partial(plain_attention, rope=partial(rotate, width=8, theta=5e5, in_pairs=True))
    return (rms_5(w, "norm", block(w / "mtp_block.0", x, rms_5, attention, mlp)),) * 2


def nemotron(tensors, hidden, embeds):
    first, second = Under(tensors, "mtp.layers.0."), Under(tensors, "mtp.layers.1.")
    x = first("eh_proj", torch.cat((rms_5(first, "enorm", embeds), rms_5(first, "hnorm", hidden)), -1))
    x = x + plain_attention(first / "mixer", rms_5(first, "norm", x), rope=lambda each: each)
    x = x + deepseek_experts(second / "mixer", rms_5(second, "norm", x), 1.0)
    return (rms_5(second, "final_layernorm", x),) * 2


def _latent(norm, factor):
    return partial(
        deepseek, norm=norm, attention=latent_attention, feed_forward=partial(deepseek_experts, factor=factor)
    )


def _plain(feed_forward, **rope):
    attention = partial(plain_attention, rope=partial(rotate, **rope))
    return partial(deepseek, norm=rms_5, attention=attention, feed_forward=feed_forward)


def glm_ocr(tensors, hidden, embeds):
    """Its blocks have a norm after each part too."""
    w = Under(tensors, f"model.language_model.layers.{LAYERS}.")
    x = w("eh_proj", torch.cat((rms_5(w, "enorm", embeds), rms_5(w, "hnorm", hidden)), -1))
    attended = plain_attention(w / "self_attn", rms_5(w, "input_layernorm", x), partial(rotate, width=8, in_pairs=True))
    x = x + rms_5(w, "post_self_attn_layernorm", attended)
    x = x + rms_5(w, "post_mlp_layernorm", mlp(w / "mlp", rms_5(w, "post_attention_layernorm", x)))
    return (rms_5(w, "shared_head.norm", x),) * 2


FORMULAS = {
    "qwen3_next": partial(qwen3, feed_forward=qwen_experts),
    "qwen3_5_text": qwen3,
    "qwen3_5_moe_text": partial(qwen3, feed_forward=qwen_experts),
    "qwen4_text": qwen4,
    "qwen4_moe_text": partial(qwen4, feed_forward=qwen_experts),
    "qwen4_exp_text": partial(qwen4, feed_forward=qwen_experts),
    "deepseek_v3": _latent(rms, 2.5),
    "deepseek_v32": _latent(rms, 2.5),
    "glm_moe_dsa": _latent(rms_5, 2.5),
    "glm4_moe": _plain(partial(deepseek_experts, factor=1.0), width=4),
    "glm4_moe_lite": _latent(rms_5, 1.8),
    "glm4v_moe_text": partial(_plain(partial(deepseek_experts, factor=1.0), width=4), model="model.language_model"),
    "glm_ocr_text": glm_ocr,
    "hy_v3": partial(_plain(hunyuan_experts, width=8, theta=11158840.0), last="final_layernorm"),
    "ernie4_5_moe": ernie,
    "nemotron_h": nemotron,
}
