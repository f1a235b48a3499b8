"""Tiny random Gemma 4 models with their assistants, and the drafts that transformers makes with those."""

from copy import deepcopy

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.generation import candidate_generator

from support import shrunken
from tests.tiny import byte_tokenizer

WINDOW = 20
SIZES = {"sliding_window": WINDOW, "vocab_size": 272, "vocab_size_per_layer_input": 272}
_OWN_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "initializer_range": 0.2,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
}


def tiny_assistant(target, is_clustered=False, **changes):
    """`changes` are to its text config. With `is_clustered` it scores only a part of its vocabulary."""
    text = target.config.get_text_config()
    full = text.per_layer_config[text.num_hidden_layers - 1]
    own = {"per_layer_config": {1: {"head_dim": full.head_dim, "num_key_value_heads": full.num_key_value_heads}}}
    config = AutoConfig.for_model(
        text.model_type.replace("text", "assistant"),
        text_config=text.to_dict() | deepcopy(_OWN_SIZES) | own | changes,
        backbone_hidden_size=text.hidden_size,
        use_ordered_embeddings=is_clustered,
        num_centroids=16,
        centroid_intermediate_top_k=4,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    assistant = AutoModelForCausalLM.from_config(config).eval()
    if is_clustered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(text.vocab_size))
    return assistant


def saved_pair(folder, family="gemma4_text", is_clustered=False, **settings):
    """Saves `folder`/target and `folder`/assistant. Returns the two models, and the inputs of a call of the target."""
    target, inputs = shrunken.build(family, **SIZES | settings)
    target.generation_config = GenerationConfig()
    target.save_pretrained(folder / "target")
    byte_tokenizer().save_pretrained(folder / "target")
    (assistant := tiny_assistant(target, is_clustered)).save_pretrained(folder / "assistant")
    return target, assistant, inputs


@torch.no_grad()
def transformers_draft(target, assistant, tokens, depth, inputs=None):
    """The tokens and logits of transformers' candidate generator after `tokens`. `inputs` have the prompt's pictures.

    It is given the keys that the last token but one saw, as in vLLM. In `generate()` it may also see one key beyond the
    window, and those of rejected draft tokens.
    """
    ids = torch.tensor([tokens])
    further = {name: value for name, value in (inputs or {}).items() if name not in ("input_ids", "attention_mask")}
    for name in (name for name in further if name.endswith("token_type_ids")):
        further[name] = pad(further[name], (0, len(tokens) - 1 - further[name].shape[1]))
    generator = candidate_generator.SinglePositionMultiTokenCandidateGenerator(
        assistant, target.get_input_embeddings(), GenerationConfig(max_length=len(tokens) + depth + 1)
    )
    generator.num_assistant_tokens = depth
    outputs = target(input_ids=ids[:, :-1], **further, **generator.model_kwargs_overrides, use_cache=False)
    shared = outputs.shared_kv_states
    shared["sliding_attention"] = tuple(each[:, :, -WINDOW:] for each in shared["sliding_attention"])
    candidates, logits = generator.get_candidates(ids, {}, outputs, False, 0)
    return candidates[0, len(tokens) :].tolist(), logits[0]
