"""GGUF files for tests: stubs that hold no model, and a hybrid of random blocks."""

import gguf
import numpy as np


def write_stub(path, kind="model", title=None, parts=1, tokens=()):
    """Returns the paths of its parts. It has a tensor for each, whose values count up from the part's number."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip" if kind == "mmproj" else "llama", split_max_tensors=int(parts > 1))
    writer.add_type(kind)
    writer.add_name(title or "")
    writer.add_token_list(tokens) if tokens else None
    for number in range(parts):
        writer.add_tensor(f"blk.{number}.ffn_up.weight", np.arange(64, dtype=np.float32).reshape(2, 32) + number + 0.1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def write_hybrid(path):
    """A Qwen3.5 of random blocks, with its linear-attention heads of 128 and a tied embedding."""
    keys = {"block_count": 2, "context_length": 128, "embedding_length": 256, "feed_forward_length": 768}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"attention.key_length": 128, "attention.value_length": 128, "rope.freq_base": 500.0}
    keys |= {"rope.dimension_count": 32, "rope.dimension_sections": [8, 4, 4, 0], "ssm.conv_kernel": 4}
    keys |= {"ssm.state_size": 16, "ssm.group_count": 4, "ssm.time_step_rank": 12, "ssm.inner_size": 1536}
    tensors = {"0.attn_qkv": ("Q5_K", 1664, 256), "0.attn_gate": ("Q4_K", 1536, 256), "0.ssm_out": ("Q4_K", 256, 1536)}
    tensors |= {"0.ssm_beta_alpha": ("Q8_0", 24, 256), "0.ssm_conv1d": (1664, 4), "0.ssm_norm": (128,)}
    tensors |= {"1.attn_q": ("Q4_K", 1024, 256), "1.attn_k": ("Q8_0", 256, 256), "1.attn_v": ("Q6_K", 256, 256)}
    tensors |= {"1.attn_output": ("Q5_K", 256, 512), "1.attn_q_norm": (128,), "1.attn_k_norm": (128,)}
    for block, kind in enumerate(("Q6_K", "Q3_K")):
        tensors |= {f"{block}.ffn_{name}": (kind, 768, 256) for name in ("gate", "up")}
        tensors |= {f"{block}.ffn_down": (kind, 256, 768)}
        tensors |= {f"{block}.{name}_norm": (256,) for name in ("attn", "post_attention")}
    tensors = {f"blk.{name}.weight": each for name, each in tensors.items()}
    tensors |= {"token_embd.weight": ("Q6_K", 288, 256), "output_norm.weight": (256,), "blk.0.ssm_dt.bias": (12,)}
    writer, random = gguf.GGUFWriter(path, "qwen35"), np.random.default_rng(0)
    for name, value in keys.items():
        writer.add_key_value(f"qwen35.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("blk.0.ssm_a", -random.random(12, np.float32))
    for name, (kind, *shape) in tensors.items():
        if stored := gguf.GGMLQuantizationType.__members__.get(kind):
            writer.add_tensor(name, _small_blocks(stored, shape, random), raw_dtype=stored)
        else:
            writer.add_tensor(name, random.random((kind, *shape), np.float32))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return path


def _small_blocks(kind, shape, random):
    """Rows of blocks, drawn from those random ones whose weights are of a usual size."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (4096, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    usual = blocks[(largest > 0.02) & (largest < 0.2)]
    return random.choice(usual, (shape[0], shape[1] // columns)).reshape(shape[0], -1)
