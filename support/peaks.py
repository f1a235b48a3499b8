"""Compares a plan's memory with the simulator's peak."""

import gc

import torch

import spanwise
from support import shrunken

ARCHITECTURES = [
    *("llama", "gpt2", "opt", "bloom", "falcon", "gpt_neox", "phi3", "qwen3"),
    *("gemma2", "gemma3_text", "mistral"),  # sliding windows
    *("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"),  # experts, and a latent cache
    *("mamba2", "lfm2", "qwen3_next"),  # state-space and hybrid layers
]
NEW_TOKENS = 3


def compare(folder, context, batch=1, hardware="3xA40", prompt=None, **options):
    """For each GPU, the plan's bytes (which leave out its reserve) and the simulator's peak."""
    gc.collect()
    with spanwise.simulate(hardware) as rig:
        options |= {"gpus": "all", "context": context, "batch": batch}
        plan = spanwise.plan(folder, **options)
        model, processor = spanwise.load(folder, **options)
        ids = torch.randint(3, 50, (batch, context - NEW_TOKENS), generator=torch.Generator().manual_seed(0))
        inputs = prompt(processor) if prompt else {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if batch > 1:
            inputs["attention_mask"][0, :5] = 0
        model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        return plan, [(allocation.needed, rig.peak_memory[allocation.index]) for allocation in plan.gpus]


def save_tiny(architecture, folder, context):
    limits = dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), context)
    shrunken.build(architecture, "text", **limits)[0].save_pretrained(folder)
    return folder
