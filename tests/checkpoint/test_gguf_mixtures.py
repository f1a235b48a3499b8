"""Mixtures, hybrids and vision models, in the files that llama.cpp's converter made of tiny random originals."""

import shutil
import tarfile
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

import spanwise
from checkpoint.gguf_originals import answer_of, picture, picture_inputs
from checkpoint.mtp.heads import assert_close, checkpoint_at, loaded, output_of
from spanwise.checkpoint.model import read_checkpoint
from spanwise.compat.processor_call import ProcessorCall
from spanwise.config import LoadOptions
from spanwise.engine.request import Message
from spanwise.frontend.chat_renderer import ChatRenderer
from spanwise.planning.blocks import named_tensors
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.quantization.mtp import why_no_head

TEXT_MODELS = ["qwen2-moe", "qwen3-moe", "mixtral", "phimoe", "minimax-m2", "gpt-oss", "glm4-moe", "glm4-moe-lite"]
TEXT_MODELS += ["deepseek-v2", "deepseek-v3", "deepseek-v3.2", "glm-dsa", "qwen3-next", "qwen3.5", "qwen3.5-moe-fused"]
TEXT_MODELS += ["qwen4-exp", "deepseek-v4"]
VISION_MODELS = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5-vl", "qwen3.5-moe-vl", "gemma3-vl"]
VISION_MODELS += ["gemma4-vl", "gemma4-small-vl", "gemma4-unified-vl", "qwen4-exp-vl"]
ON_CPU = {"device_map": "cpu", "dtype": "float32", "enforce_eager": True}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("gguf_originals.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder := tmp_path_factory.mktemp("originals"))
    return folder


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals / name, tmp_path / name)


def rewrite(path, change):
    """`change` edits the keys, and the tensors as floats. In a tensor's place it may put its blocks and their type."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = {tensor.name: tensor.data.astype(np.float32) for tensor in reader.tensors}
    change(keys, tensors)
    path.unlink()
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        data, kind = values if isinstance(values, tuple) else (np.ascontiguousarray(values), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_original(folder):
    model, processor = spanwise.load(folder / "model.gguf", **ON_CPU)
    expected, inputs = load_file(folder / "expected.safetensors"), None
    if "input_ids" in expected:
        inputs = picture_inputs(processor)
        assert inputs["input_ids"].equal(expected["input_ids"])
    torch.testing.assert_close(answer_of(model, inputs), expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", TEXT_MODELS + VISION_MODELS)
def test_the_originals_answer(originals, name):
    assert_original(originals / name)


def test_a_processor_gets_no_argument_that_it_would_warn_of(originals, monkeypatch):
    processor, warnings = read_checkpoint(originals / "gemma3-vl/model.gguf", LoadOptions()).processor, []
    processor.chat_template += "{{ mood }}"
    monkeypatch.setattr("transformers.processing_utils.logger.warning", warnings.append)
    renderer = ChatRenderer(ProcessorCall.of(processor), None)
    rendered = renderer.render([Message.of("user", "Hi")], {"mood": "calm", "enable_thinking": False})
    assert (rendered.text[-4:], warnings) == ("calm", [])


@pytest.mark.transformers4
@pytest.mark.parametrize("name", ["qwen2-moe", "mixtral"])
def test_a_tensor_for_each_expert_and_no_key_for_their_width(copy_of, name):
    def change(keys, tensors):
        keys.pop("qwen2moe.expert_feed_forward_length", None)
        for stack in [each for each in tensors if "_exps" in each and name == "mixtral"]:
            tensors |= {stack.replace("_exps", f".{number}"): each for number, each in enumerate(tensors.pop(stack))}

    rewrite((folder := copy_of(name)) / "model.gguf", change)
    assert_original(folder)


def projections_apart(keys, tensors):
    del keys["qwen35.attention.recurrent_layers"]
    tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"] = np.split(
        tensors.pop("blk.0.attn_qkv_gate.weight"), [-96]
    )
    tensors["blk.0.ssm_beta.weight"], tensors["blk.0.ssm_alpha.weight"] = np.split(
        tensors.pop("blk.0.ssm_beta_alpha.weight"), 2
    )


def one_projection(keys, tensors):
    parts = *np.split(tensors.pop("blk.0.attn_qkv.weight"), [16, 32]), tensors.pop("blk.0.attn_gate.weight")
    tensors["blk.0.ssm_in.weight"] = np.concatenate([part.reshape(2, -1, 32) for part in parts], 1).reshape(-1, 32)


def latent_heads_whole(keys, tensors):
    for name in ("key", "value"):
        keys[f"deepseek2.attention.{name}_length"] = keys.pop(f"deepseek2.attention.{name}_length_mla")
    for block in ("blk.0", "blk.1"):
        halves = tensors.pop(f"{block}.attn_k_b.weight").swapaxes(1, 2), tensors.pop(f"{block}.attn_v_b.weight")
        tensors[f"{block}.attn_kv_b.weight"] = np.concatenate(halves, 1).reshape(-1, 32)


def no_word_on_truncating(keys, tensors):
    del keys["gpt-oss.rope.scaling.yarn_truncate"]


def up_and_down_swapped(keys, tensors):
    for up in [name for name in tensors if "ffn_up" in name]:
        tensors[up], tensors[down] = tensors[down := up.replace("ffn_up", "ffn_down")], tensors[up]


def no_token_for_pictures(keys, tensors):
    count = keys["tokenizer.ggml.tokens"].index("<image_soft_token>")
    keys |= {name: keys[name][:count] for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    tensors["token_embd.weight"] = tensors["token_embd.weight"][:count]


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("qwen3.5/model.gguf", projections_apart),
        ("qwen3-next/model.gguf", one_projection),
        ("deepseek-v2/model.gguf", latent_heads_whole),
        ("gpt-oss/model.gguf", no_word_on_truncating),
        ("gemma3-vl/mmproj.gguf", up_and_down_swapped),
        ("gemma3-vl/model.gguf", no_token_for_pictures),
    ],
)
def test_the_layouts_of_older_converters(copy_of, file, change):
    name, filename = file.split("/")
    rewrite((folder := copy_of(name)) / filename, change)
    assert_original(folder)


@pytest.mark.parametrize("gates", [Type.MXFP4, Type.BF16])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-next", "gpt-oss"])
def test_mixed_types_stay_packed_on_a_broken_split(copy_of, tmp_path, name, gates):
    """Gate and up, and the two parts of Qwen3-Next's projection, get different types."""

    def quantize(keys, tensors, expand=False):
        for tensor, values in tensors.items():
            if values.ndim > 1 and values.shape[-1] % 32 == 0 and tensor.endswith("weight") and "_inp" not in tensor:
                kind = (Type.Q4_0, Type.Q8_0)[zlib.crc32(tensor.encode()) % 2]
                if "_gate" in tensor:
                    is_joined = "_exps" in tensor or (name == "qwen3-next" and "attn_gate" in tensor)
                    kind = gates if is_joined else Type.MXFP4
                blocks = gguf.quantize(values, kind)
                tensors[tensor] = gguf.dequantize(blocks, kind) if expand else (blocks, kind)

    packed = copy_of(name) / "model.gguf"
    rewrite(expanded := shutil.copyfile(packed, tmp_path / "expanded.gguf"), lambda *file: quantize(*file, expand=True))
    rewrite(packed, quantize)
    with spanwise.simulate("2x3090", ["peer-zeros"]):
        model, _ = spanwise.load(packed, **ON_CPU | {"device_map": {"": 0, "model.layers.1": 1}})
        logits, held = answer_of(model), sum(tensor.nbytes for _, tensor in named_tensors(model))
    torch.testing.assert_close(logits, answer_of(spanwise.load(expanded, **ON_CPU)[0]), rtol=1e-4, atol=1e-4)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(packed).tensors if not tensor.name.startswith("blk.2."))
    assert held == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "glm4-moe"])
def test_the_mtp_head_gets_its_original_names_and_values_back(originals, name):
    checkpoint = checkpoint_at(originals / name / "model.gguf")
    head = load_file(originals / name / "expected.safetensors")
    del head["logits"]
    found = {name: each.floats() for name, each in checkpoint.mtp.gguf.weights.items() if ".experts." not in name}
    torch.testing.assert_close(found, head)
    assert (checkpoint.config.num_hidden_layers, head.keys() & checkpoint.headers.tensors.keys()) == (2, set())


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "qwen3.5-moe-vl", "glm4-moe"])
def test_a_quantized_mtp_head_stays_packed(copy_of, tmp_path, name):
    def quantize(keys, tensors, expand=False):
        for tensor, values in tensors.items():
            is_matrix = values.ndim > 1 and values.shape[-1] % 32 == 0 and "_inp" not in tensor
            if tensor.startswith("blk.2.") and is_matrix:
                blocks = gguf.quantize(values, Type.Q4_0)
                tensors[tensor] = gguf.dequantize(blocks, Type.Q4_0) if expand else (blocks, Type.Q4_0)

    packed = copy_of(name) / "model.gguf"
    rewrite(expanded := shutil.copyfile(packed, tmp_path / "expanded.gguf"), lambda *file: quantize(*file, expand=True))
    rewrite(packed, quantize)
    head = loaded(packed)
    assert isinstance(head.layers[0].self_attn.o_proj, PackedMatrix)
    assert_close(output_of(head), output_of(loaded(expanded)))


def test_qwen4s_mtp_head_gets_its_two_projections_back(originals):
    head, reader = loaded(file := originals / "qwen4-exp" / "model.gguf"), gguf.GGUFReader(file)
    (joined,) = (torch.tensor(each.data).float() for each in reader.tensors if "eh_proj" in each.name)
    assert torch.equal(torch.cat((head.embedding_projection.weight, head.projection.weight), 1), joined)


def test_an_mtp_head_in_a_file_of_its_own(copy_of):
    def keep(is_wanted, **changes):
        def change(keys, tensors):
            keys.update({f"qwen35.{name}": value for name, value in changes.items()})
            for name in [name for name in tensors if not is_wanted(name)]:
                del tensors[name]

        return change

    file = (folder := copy_of("qwen3.5")) / "Tiny-1B-F32.gguf"
    expected = output_of(loaded((folder / "model.gguf").rename(file)))
    rewrite(side := shutil.copyfile(file, folder / "mtp-Other-F32.gguf"), keep(lambda name: "blk.2." in name))
    rewrite(file, keep(lambda name: "blk.2." not in name, block_count=2, nextn_predict_layers=0))
    assert why_no_head(checkpoint_at(file)) == "it has no MTP head"
    side.rename(folder / "mtp-Tiny-F32.gguf")
    assert_close(output_of(loaded(folder)), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda keys, tensors: tensors.pop("blk.2.ffn_up_exps.weight"), "its files have no MTP head"),
        (lambda keys, tensors: tensors.pop("blk.2.nextn.hnorm.weight"), "mtp.pre_fc_norm_hidden.weight"),
        (lambda keys, tensors: [each.fill(0) for name, each in tensors.items() if "blk.2." in name], "all zeros"),
    ],
)
def test_a_faulty_mtp_head_is_no_head(copy_of, change, reason):
    rewrite(file := copy_of("qwen3-next") / "model.gguf", change)
    assert reason in why_no_head(checkpoint_at(file))


def test_a_picture_through_the_engine(originals):
    path, row = originals / "qwen3.5-vl" / "model.gguf", {"prompt": "What is it?", "image": picture()}
    model, processor = spanwise.load(path, **ON_CPU)
    inputs = picture_inputs(processor)
    expected = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with spanwise.Engine(path, context=512, max_pixels=2**17, **ON_CPU) as engine:
        (result,) = engine.generate([row], max_tokens=4, temperature=0)
    assert result["answer"] == processor.decode(expected, skip_special_tokens=True)


def test_without_its_projector_it_is_a_text_model(originals):
    path = originals / "qwen3-vl-moe" / "model.gguf"
    with spanwise.Engine(path, mmproj="none", context=64, **ON_CPU) as engine:
        (result,) = engine.generate([{"prompt": "What is it?", "image": picture()}], max_tokens=1)
    assert "takes no images" in result["error"]["message"]
    text_model, whole = (spanwise.load(path, mmproj=mmproj, **ON_CPU)[0] for mmproj in ("none", None))
    assert (text_model.config.model_type, whole.config.model_type) == ("qwen3_moe", "qwen3_vl_moe")
    torch.testing.assert_close(answer_of(text_model), answer_of(whole))


@pytest.mark.parametrize(
    ("origin", "keys", "tensors", "message"),
    [
        ("gemma3-vl", {}, {}, "mmproj.gguf is a gemma3 projector, and the model is a qwen35"),
        ("qwen3-vl", {}, {}, "doesn't feed the 0 layers"),
        ("qwen3.5-vl", {"clip.projector_type": "pixtral"}, {}, "of the kind 'pixtral'"),
        ("qwen3.5-vl", {"clip.vision.projection_dim": 64}, {}, "of width 64, and this one has 32"),
        ("qwen3.5-vl", {"clip.vision.swiglu_clamp": 7.0}, {}, "aren't read: clip.vision.swiglu_clamp"),
        ("qwen3.5-vl", {}, {"v.pre_ln.weight": np.ones(8, np.float32)}, "aren't read: v.pre_ln.weight"),
    ],
)
def test_a_projector_that_does_not_fit(originals, copy_of, origin, keys, tensors, message):
    """It is refused if it was named, and left out with a warning if it was only found."""
    folder = copy_of("qwen3.5-vl")
    projector = shutil.copyfile(originals / origin / "mmproj.gguf", folder / "mmproj.gguf")
    rewrite(projector, lambda own_keys, own_tensors: (own_keys.update(keys), own_tensors.update(tensors)))
    with pytest.raises(spanwise.SpanwiseError, match=message):
        read_checkpoint(folder / "model.gguf", LoadOptions(mmproj=projector))
    checkpoint = read_checkpoint(folder / "model.gguf", LoadOptions())
    assert not checkpoint.takes_images
    assert [each.severity for each in checkpoint.gguf.check(checkpoint.options) if message in each.message] == [
        "warning"
    ]
