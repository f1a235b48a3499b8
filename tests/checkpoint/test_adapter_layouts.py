"""An adapter gives the logits of the model that it was trained on, whichever class or release that was."""

import copy
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import spanwise
import tiny
from spanwise.checkpoint.adapters import adapter_sizes
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from spanwise.runtime.loader import Loader

IDS = tiny.prompt_ids()
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "r": 4} | settings)


def train(model, config, folder):
    tuned = peft.get_peft_model(model, config).eval()
    for weight in tuned.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 5
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


@torch.no_grad()
def assert_logits(base, adapter, wanted, **inputs):
    model, _ = spanwise.load(base, adapter=adapter, device_map="cpu", images=0)
    torch.testing.assert_close(model(**{"input_ids": IDS} | inputs).logits, wanted, atol=1e-4, rtol=1e-4)
    return model


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its tower has a `q_proj` and a `layers` too. Returns the whole model, its text model, and their folders."""
    text = tiny.tiny_model(**SIZES)
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text.config, image_token_index=259, vision_feature_layer=-1
    )
    whole = transformers.LlavaForConditionalGeneration(config).eval()
    decoder = whole.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    folders = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("text")
    for model, folder in zip((whole, text), folders, strict=True):
        model.save_pretrained(folder)
    return whole, text, *folders


TEXT_ADAPTERS = {
    "plain": lambda: lora(task_type="CAUSAL_LM"),
    "all linear, with DoRA": lambda: lora(target_modules="all-linear", use_dora=True),
    "patterns": lambda: lora(
        target_modules=r"model\.layers\.\d\.(self_attn|mlp)\.(q|up)_proj|lm_head",
        exclude_modules=r"model\.layers\.0\.mlp.*",
        rank_pattern={"^model.layers.1.mlp.up_proj": 2},
        alpha_pattern={"model.layers.0.self_attn.q_proj": 40},
        use_rslora=True,
    ),
    "one layer, and saved modules": lambda: lora(layers_to_transform=[1], modules_to_save=["model.norm", "lm_head"]),
    "tokens": lambda: lora(trainable_token_indices={"model.embed_tokens": [11, 52]}),
    "parameters": lambda: lora(target_modules=[], target_parameters=["model.layers.1.self_attn.q_proj.weight"]),
    "IA3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.transformers4
@pytest.mark.parametrize("kind", TEXT_ADAPTERS)
def test_an_adapter_of_the_text_class_on_the_whole_model(llava, tmp_path, kind):
    _, text, folder, _ = llava
    tuned = train(copy.deepcopy(text), TEXT_ADAPTERS[kind](), tmp_path)
    model = assert_logits(folder, tmp_path, tuned(input_ids=IDS).logits)
    assert not [name for name, _ in model.named_parameters() if "vision" in name and "default" in name]


@pytest.mark.transformers4
def test_an_adapter_of_the_bare_model(llava, tmp_path):
    _, text, *folders = llava
    config = lora(task_type="FEATURE_EXTRACTION", alpha_pattern={"^layers.1.self_attn.v_proj": 30})
    wanted = text.lm_head(train(copy.deepcopy(text.model), config, tmp_path)(input_ids=IDS).last_hidden_state)
    for folder in folders:
        assert_logits(folder, tmp_path, wanted)


@pytest.mark.transformers4
def test_an_adapter_of_the_text_class_on_the_bare_model(llava, tmp_path):
    _, text, _, folder = llava
    tuned = train(copy.deepcopy(text), lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]), tmp_path)
    bare = Loader.prepare(folder, LoadOptions(adapter=tmp_path, device_map="cpu"), transformers.LlamaModel).load()
    torch.testing.assert_close(bare(IDS).last_hidden_state, tuned.get_base_model().model(IDS).last_hidden_state)


@pytest.mark.transformers4
def test_an_adapter_of_the_whole_model_on_the_text_class(llava, tmp_path):
    whole, _, _, folder = llava
    tuned = train(copy.deepcopy(whole), lora(modules_to_save=["lm_head", "multi_modal_projector"]), tmp_path)
    assert_logits(folder, tmp_path, tuned(input_ids=IDS).logits)


@pytest.mark.transformers4
def test_an_adapter_from_the_other_release_s_layout(llava, tmp_path):
    whole, _, folder, _ = llava
    tuned = train(copy.deepcopy(whole), lora(modules_to_save=["lm_head", "multi_modal_projector"]), tmp_path)
    moves = [
        ("language_model.model.", "model.language_model."),
        ("language_model.lm_head.", "lm_head."),
        ("vision_tower.vision_model.", "model.vision_tower."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
    ]
    moves = dict(moves + [(new, old) for old, new in moves])
    start = re.compile(rf"(?<=^base_model\.model\.)({'|'.join(moves)})")
    path = tmp_path / "adapter_model.safetensors"
    save_file({start.sub(lambda at: moves[at[0]], name): w.clone() for name, w in load_file(path).items()}, path)
    inputs = {"input_ids": torch.tensor([[5, 259, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    model = assert_logits(folder, tmp_path, tuned(**inputs).logits, **inputs)

    checkpoint = read_checkpoint(folder, LoadOptions(adapter=tmp_path))
    planned = adapter_sizes(checkpoint, checkpoint.skeleton("float32"))
    assert {name for name in planned if "lora" in name} == {
        name.replace(".default", "") for name, _ in model.named_parameters() if "lora" in name
    }


class SeparateExperts(nn.Module):
    """A block of experts as transformers 4 has it: every layer is an `nn.Linear`."""

    def __init__(self, fused, names):
        super().__init__()
        stacks = *fused.experts.gate_up_proj.chunk(2, 1), fused.experts.down_proj
        self.names, self.gate = names, linear(fused.gate.weight)
        self.experts = nn.ModuleList(
            nn.ModuleDict(zip(names, map(linear, weights), strict=True)) for weights in zip(*stacks, strict=True)
        )

    def forward(self, hidden):
        best = self.gate(hidden).topk(2)
        shares = torch.zeros(*hidden.shape[:-1], len(self.experts)).scatter(-1, best.indices, best.values.softmax(-1))
        layers = ([expert[name] for name in self.names] for expert in self.experts)
        outputs = [down(nn.functional.silu(gate(hidden)) * up(hidden)) for gate, up, down in layers]
        return (torch.stack(outputs, -1) * shares[..., None, :]).sum(-1)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.detach().clone()
    return layer


def with_separate_experts(model_type, folder):
    is_mixtral = model_type == "mixtral"
    experts = {"num_local_experts": 3} if is_mixtral else {"num_experts": 3, "moe_intermediate_size": 12}
    model = tiny.tiny_model(model_type, **SIZES, **experts, num_experts_per_tok=2, norm_topk_prob=True)
    tiny.save(folder, model)
    for layer in model.model.layers:
        block = SeparateExperts(layer.mlp, ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj"))
        del layer.mlp
        layer.add_module("block_sparse_moe" if is_mixtral else "mlp", block)
        vars(layer)["mlp"] = block
    return nn.ModuleDict({"model": model.model, "lm_head": model.lm_head})


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"], "lora_dropout": 0.1, "use_rslora": True}),
        ("mixtral", {"target_modules": r".*1\.block_sparse_moe\.experts\.[02]\.w3"}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "down_proj"], "rank_pattern": {"experts.1.down_proj": 7}}),
        ("qwen3_moe", {"target_modules": ["gate"], "alpha_pattern": {"0.mlp.gate": 30}}),
        ("qwen3_moe", {"target_modules": r".*\.0\.self_attn\.q_proj"}),
    ],
    ids=str,
)
def test_an_adapter_of_separate_experts(tmp_path, model_type, settings):
    old = with_separate_experts(model_type, tmp_path / "base")
    train(old, lora(**settings), tmp_path / "lora")
    assert_logits(tmp_path / "base", tmp_path / "lora", old.lm_head(old.model(IDS).last_hidden_state))


def test_an_expert_that_the_file_lacks_and_dora_on_experts(tmp_path):
    def causes():
        return [each.cause for each in spanwise.plan(tmp_path / "base", adapter=tmp_path, device_map="cpu").findings]

    train(with_separate_experts("mixtral", tmp_path / "base"), lora(target_modules=["w2"], use_dora=True), tmp_path)
    assert causes() == ["model-unsupported"]
    train(with_separate_experts("mixtral", tmp_path / "base"), lora(target_modules=["w2"]), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "experts.1." not in name}, path)
    assert causes() == ["checkpoint-damaged"]


@pytest.mark.transformers4
def test_a_layer_that_a_moved_adapter_lacks(llava, tmp_path):
    _, text, folder, _ = llava
    train(copy.deepcopy(text), lora(), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "layers.1." not in name}, path)
    with pytest.raises(spanwise.SpanwiseError, match="lacks 4 weights"):
        spanwise.load(folder, adapter=tmp_path, device_map="cpu", images=0)
