"""Quantized GGUF files stay packed, and work wherever another checkpoint does."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from peft import LoraConfig, get_peft_model

import spanwise
from checkpoint.test_gguf import IDS, assert_same, model_of, write
from spanwise.checkpoint.fingerprint import fingerprint
from spanwise.checkpoint.gguf import header
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from spanwise.planning.blocks import named_tensors
from spanwise.utils.versions import TRANSFORMERS_5
from support.stages import InStages

pytestmark = pytest.mark.transformers4
TYPES = [Type.Q8_0, Type.Q4_0, Type.Q5_0]
PLAIN = {"enforce_eager": True}
needs_5 = pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no such model")


def stored_size(path):
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_mixed_types_keep_their_size_and_their_logits_on_a_broken_split(tmp_path, tied):
    model = model_of(hidden_size=128, intermediate_size=256, tie_word_embeddings=tied, initializer_range=0.05)
    path = write(tmp_path, model, types=TYPES)
    device_map = {"": 0, "model.layers.1": 1}
    with spanwise.simulate("2x3090", ["peer-zeros"]):
        loaded, _ = spanwise.load(path, device_map=device_map, dtype="float32", **PLAIN)
        tensors = {tensor for _, tensor in named_tensors(loaded)}
        assert {tensor.device.index for tensor in tensors} == {0, 1}
        assert sum(tensor.nbytes for tensor in tensors) == pytest.approx(stored_size(path), rel=0.05)
        torch.testing.assert_close(loaded(IDS).logits.cpu(), model(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(Type, "NVFP4"), reason="this release of gguf doesn't know the type")
def test_nvfp4_has_a_scale_beside_its_blocks(tmp_path):
    model = model_of(hidden_size=64)
    blocks = np.random.default_rng(0).integers(0, 120, (32, 36), np.uint8)
    weight = torch.from_numpy(gguf.dequantize(blocks, Type.NVFP4)) / 512
    model.model.layers[0].self_attn.k_proj.weight.data = weight.view(2, 8, 2, 64).transpose(1, 2).reshape(32, 64)
    tensors = {"weight": (blocks, Type.NVFP4), "scale": [1 / 512], "input_scale": [3.0]}
    path = write(tmp_path, model, tensors={f"blk.0.attn_k.{leaf}": each for leaf, each in tensors.items()})
    assert_same(path, model, **PLAIN)


@torch.no_grad()
def test_each_rank_of_a_pipeline_holds_only_its_own_layers(tmp_path):
    model = model_of()
    engine = InStages(write(tmp_path, model, types=TYPES), stages=2, dtype="float32", **PLAIN)
    [last] = engine.others
    held = [{tensor.is_meta for _, tensor in named_tensors(layer)} for layer in last.model.layers]
    assert held == [{True}, {False}]
    torch.testing.assert_close(engine.model(IDS, use_cache=False).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "card", "dtype"),
    [
        ("llama", Type.Q8_0, "3090", "bfloat16"),
        ("llama", Type.Q8_0, "T4", "float16"),
        ("llama", Type.F16, "3090", "float16"),
        ("gemma2", Type.Q8_0, "T4", "float32"),
        ("gemma2", Type.F16, "3090", "bfloat16"),
    ],
)
def test_the_cards_choose_the_dtype(tmp_path, family, kind, card, dtype):
    path = write(tmp_path, model_of(family, head_dim=8), types=[kind])
    with spanwise.simulate(card):
        assert spanwise.plan(path, context=16).dtype == dtype


def test_only_full_size_weights_are_quantized_while_loading(tmp_path):
    model = model_of()
    loaded, _ = spanwise.load(write(tmp_path, model), device_map="cpu", quantize="8bit", **PLAIN)
    assert "weight" not in dict(loaded.model.layers[0].self_attn.q_proj.named_parameters())
    assert torch.cosine_similarity(loaded(IDS).logits, model(IDS).logits, -1).min() > 0.98

    path = write(tmp_path, model, types=[Type.Q8_0])
    findings = spanwise.plan(path, device_map="cpu", quantize="4bit").findings
    assert any("4bit is ignored: the model is in GGUF Q8_0" in each.message for each in findings)
    with pytest.raises(spanwise.SpanwiseError, match="GGUF file can't be quantized"):
        spanwise.plan(path, device_map="cpu", quantization_config={"load_in_4bit": True})
    assert_same(path, model, quantization_config={"dequantize": True})


def test_an_adapter_of_the_original_model(tmp_path):
    model = model_of()
    path = write(tmp_path, model, types=TYPES)
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same(path, tuned, adapter=str(tmp_path / "adapter"), **PLAIN)


def test_overrides_end_tokens_and_the_fingerprint(tmp_path):
    path = write(tmp_path, model_of(), types=TYPES)
    loaded, _ = spanwise.load(path, device_map="cpu", num_hidden_layers=1, **PLAIN)
    assert (len(loaded.model.layers), loaded.generation_config.eos_token_id) == (1, [2])
    before = fingerprint(read_checkpoint(path, LoadOptions()))
    write(tmp_path, model_of(), types=TYPES[::-1])
    assert fingerprint(read_checkpoint(path, LoadOptions())) != before


@pytest.mark.parametrize(
    "keys",
    [{"block_count": 2**31}, {"attention.head_count": 0}, {"embedding_length": "wide"}, {"attention.key_length": 6}],
)
def test_keys_that_make_no_model(tmp_path, keys):
    with pytest.raises(spanwise.SpanwiseError, match="checkpoint-damaged"):
        spanwise.load(write(tmp_path, model_of(), keys), device_map="cpu")


def tensors_of_27b():
    """Qwen3.5-27B's names, shapes and types, as llama.cpp's converter and llama-quantize make them for Q4_K_M."""
    width, inner, tokens = 5120, 17408, 248_320
    yield from (("token_embd.weight", (tokens, width), Type.Q4_K), ("output.weight", (tokens, width), Type.Q6_K))
    yield "output_norm.weight", (width,), Type.F32
    for layer in range(64):
        floats = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
        matrices = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        if layer % 4 == 3:
            floats |= {"attn_q_norm.weight": (256,), "attn_k_norm.weight": (256,)}
            matrices |= {"attn_q": (12288, width), "attn_k": (1024, width), "attn_v": (1024, width)}
            matrices |= {"attn_output": (width, 6144)}
        else:
            floats |= {"ssm_a": (48,), "ssm_dt.bias": (48,), "ssm_conv1d.weight": (10240, 4), "ssm_norm.weight": (128,)}
            matrices |= {"attn_qkv_gate": (16384, width), "ssm_beta_alpha": (96, width), "ssm_out": (width, 6144)}
        finer = ("attn_qkv_gate", "attn_v", "ffn_down") if not 8 <= layer < 56 or layer % 3 == 1 else ()
        yield from ((f"blk.{layer}.{name}", shape, Type.F32) for name, shape in floats.items())
        for name, shape in matrices.items():
            yield f"blk.{layer}.{name}.weight", shape, Type.Q6_K if name in finer else Type.Q4_K


def write_hollow_27b(path):
    """The header, and a hole for the tensors. Returns their size."""
    writer, total = gguf.GGUFWriter(path, "qwen35"), 0
    keys = {"block_count": 64, "context_length": 262_144, "embedding_length": 5120, "feed_forward_length": 17408}
    keys |= {"attention.head_count": 24, "attention.head_count_kv": 4, "full_attention_interval": 4}
    keys |= {"attention.key_length": 256, "attention.value_length": 256, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e4, "rope.dimension_count": 64}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 48}
    for key, value in (keys | {"ssm.inner_size": 6144}).items():
        writer.add_key_value(f"qwen35.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>"])
    for name, shape, kind in tensors_of_27b():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        total += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + total + 2**16)
    return total


@needs_5
def test_a_27b_in_q4_k_m_fits_one_3090_with_32000_tokens(tmp_path, monkeypatch):
    size = write_hollow_27b(tmp_path / "model.gguf")
    assert round(size / 2**20) == 15_956  # as `llama-quantize --dry-run` says
    monkeypatch.setattr(header, "find_unwritten", lambda *_: None)  # or the hole is taken for a broken download
    with spanwise.simulate("3090"):
        plan = spanwise.plan(tmp_path / "model.gguf", context=32_000)
    assert plan.fits and not plan.cpu_weights
    assert not [each for each in plan.findings if each.severity != "note"]
    assert plan.gpus[0].weights == pytest.approx(size, rel=0.05)
