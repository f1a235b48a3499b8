"""Each rank's model as the loader reads it, against the slices of the whole model."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import spanwise
import tiny
from quantized_checkpoints import CHECKPOINTS, NAMES
from spanwise.checkpoint.gguf import weight as gguf_weight
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from spanwise.kernels.packed.plain import expand_whole
from spanwise.planning.blocks import complete_map
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.quantization.formats.base import COLUMNS
from spanwise.quantization.layers.experts import is_packed, unpack_experts
from spanwise.quantization.layers.linear import PackedLayer
from spanwise.quantization.recipe import Part
from spanwise.quantization.selection import quantization_of
from spanwise.quantization.slicing import inputs_kept_together, kept_together, slice_part
from spanwise.runtime.loader import Loader
from spanwise.sharding.loading import require_sliceable
from spanwise.sharding.lockstep import in_lockstep
from spanwise.sharding.packed import alignment
from spanwise.sharding.search import find_sharding
from spanwise.sharding.shard import connect_model, narrow_model
from spanwise.utils.indexing import index_of
from spanwise.utils.nested import leaves
from support.gguf_files import write_hybrid

IDS = torch.tensor([[11, 52, 93, 34, 75]])


class Ranks:
    """The loaders of a whole model and of its ranks, of which only the first has the embedding."""

    def __init__(self, path, shares=(3, 2, 1), **options):
        self.whole = Loader.prepare(path, LoadOptions(**{"device_map": "cpu", "dtype": "float32"} | options))
        needs, plan = self.whole.needs, self.whole.plan
        sharding = find_sharding(self.whole.checkpoint.skeleton("float32"))
        self.shards = sharding.divide(shares, alignment(needs.model, needs.recipe, sharding))
        table = next(name for name, each in needs.model.named_modules() if each is needs.model.get_input_embeddings())
        maps = [plan.device_map, *[complete_map(needs.model, {table: OTHER_RANK}, "cpu")] * (len(shares) - 1)]
        plans = (replace(plan, shard=shard, device_map=own) for shard, own in zip(self.shards, maps, strict=True))
        self.loaders = [replace(self.whole, plan=each) for each in plans]


def expanded(model):
    """A copy at full size. Where act-order has scattered an MLP's groups, its inner width is sorted by them."""
    model = deepcopy(model)
    orders = {each: getattr(getattr(each, "down_proj", None), "order", None) for each in model.modules()}
    for module in list(model.modules()):
        if isinstance(module, PackedLayer):
            module.unpack()
        elif is_packed(module):
            unpack_experts(module)
    for mlp, order in orders.items():
        for layer, dim in () if order is None else ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            layer.weight.data = layer.weight.index_select(dim, order)
    return model


def packed_layers(model):
    return {name for name, each in model.named_modules() if isinstance(each, PackedLayer) or is_packed(each)}


def assert_same_logits(whole, models):
    def run(ranks):
        connect_model(models[ranks.rank], ranks)
        return models[ranks.rank](inputs_embeds=embeddings).logits

    with torch.no_grad():
        embeddings, expected = models[0].get_input_embeddings()(IDS), whole(IDS).logits
    torch.testing.assert_close(in_lockstep(len(models), run)[0], expected, rtol=1e-4, atol=1e-4)


def assert_slices(ranks):
    """Every bit is the whole model's, what was packed stays so, and the ranks together give its logits."""
    whole, models = ranks.whole.load(), [each.load() for each in ranks.loaders]
    for model, shard in zip(models, ranks.shards, strict=True):
        slices = narrow_model(expected := expanded(whole), shard)
        assert slices
        found, wanted = expanded(model).state_dict(), expected.state_dict()
        assert {name: each.dtype for name, each in found.items()} == {name: each.dtype for name, each in wanted.items()}
        assert not [name for name in wanted if not (found[name].is_meta or torch.equal(found[name], wanted[name]))]
        empty = {name.rpartition(".")[0] for name in slices if not wanted.get(name, torch.ones(1)).numel()}
        assert packed_layers(model) == packed_layers(whole) - empty
    assert all(model.get_input_embeddings().weight.is_meta for model in models[1:])
    assert_same_logits(whole, models)
    return models


class MappedReads(TorchDispatchMode):
    """Counts the bytes that ops take from tensors which are mapped from a file."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in () if op.is_view or op.overloadpacket is torch.ops.aten.set_ else leaves(args):
            if tensor.is_cpu and not tensor.untyped_storage().resizable():
                self.count += result.nbytes if op is torch.ops.aten.index_select.default else tensor.nbytes
        return result


def held_bytes(model):
    return sum(each.nbytes for each in model.parameters() if not each.is_meta)


def two_layers(family="llama", **settings):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    return tiny.tiny_model(family, num_hidden_layers=2, **sizes | settings)


def assert_matrices_are_cut(path):
    """The middle of one matrix of each kind, and its two ends, along every dimension."""
    checkpoint = read_checkpoint(path, LoadOptions())
    tensors = checkpoint.gguf.tensors if checkpoint.gguf else load_file(path / "model.safetensors")
    kinds = {(each.packing, each.shape): each for each in quantization_of(checkpoint).contents.matrices}
    for matrix in kinds.values():
        part, whole = Part(matrix.packing, matrix.shape, [matrix]), expand_whole(matrix.read(tensors), torch.float32)
        for dim in range(-len(matrix.shape), 0):
            size = matrix.shape[dim]
            block = inputs_kept_together(part) if dim == COLUMNS else kept_together(matrix.packing, dim)
            step = block * max(size // 4 // block, 1)
            for spans in ([range(step, size)], [range(step), range(size - step, size)]) if size > step else ():
                index = index_of(spans).unique()
                (source,) = slice_part(part, dim, index, tensors, torch.device("cpu")).sources
                found = expand_whole(source.read(tensors), torch.float32)
                assert torch.equal(found, whole.index_select(dim, index)), (matrix.name, dim, spans)
    return {packing for packing, _ in kinds}


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_is_cut_between_its_blocks(name):
    assert assert_matrices_are_cut(CHECKPOINTS / name)


@pytest.mark.parametrize("name", ["gptq-4asymact-dense", "awq-gemm-moe", "fp8-block-dense", "mxfp4-random-gptoss"])
def test_a_stored_format(name):
    assert_slices(Ranks(CHECKPOINTS / name))


def test_a_gguf_hybrid_in_k_quants(tmp_path, monkeypatch):
    """A key head has 384 of out_proj's columns, in three places. So the heads are dealt in pairs."""
    sizes, read = [], gguf_weight._read
    monkeypatch.setattr(gguf_weight, "_read", lambda *where: sizes.append((data := read(*where)).nbytes) or data)
    ranks = Ranks(path := write_hybrid(tmp_path / "model.gguf"), (2, 1))
    assert len(assert_matrices_are_cut(path)) == 6
    assert ranks.shards[0]["modules"]["model.layers.0.linear_attn"]["bounds"] == [[0, 2, 4]]
    _, follower = assert_slices(ranks)
    sizes.clear()
    ranks.loaders[1].load()
    assert sum(sizes) == pytest.approx(held_bytes(follower), rel=0.05)


@pytest.mark.parametrize("source", ["gptq-4sym-dense", "ct-w8a16-moe", "mixtral"])
def test_a_rank_reads_only_what_it_holds(source, tmp_path, monkeypatch):
    """Mixtral's experts are stored one by one."""
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the count is of this thread's ops
    path = CHECKPOINTS / source if source in NAMES else tiny.save(tmp_path, two_layers(source).bfloat16())
    with MappedReads() as reads:
        follower = Ranks(path, (2, 1), dtype="bfloat16", enforce_eager=True).loaders[1]
        reads.count = 0
        model = follower.load()
    assert reads.count == pytest.approx(held_bytes(model), rel=0.15)  # GPTQ's g_idx is read, and not kept
    assert reads.count < 0.45 * (path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("family", "bits"), [("phi3", "4bit"), ("gpt2", "8bit")])
def test_quantizing_gives_the_codes_of_one_device(family, bits, tmp_path):
    """Phi-3 has fused projections, and GPT-2 has its inputs first."""
    assert_slices(Ranks(tiny.save(tmp_path, two_layers(family)), (2, 1), quantize=bits))


def test_a_tied_output_layer_is_a_view_of_the_embedding(tmp_path):
    """A .bin file has the table under both names."""
    model = two_layers("mixtral", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    first, *_ = assert_slices(Ranks(tmp_path))
    assert first.lm_head.weight.data_ptr() == first.model.embed_tokens.weight.data_ptr()


def test_a_file_that_changes_after_the_plan_is_still_checked(tmp_path):
    ranks = Ranks(tiny.save(tmp_path, two_layers()), (1, 1))
    tensors, name = load_file(file := tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors = {key: each.clone() for key, each in tensors.items()}
    for change, words in (
        ({name: None}, "would be left random"),
        ({name: torch.zeros(512, 128)}, "is stored as"),
        ({"model.layers.1.mlp.up_proj.smoothing": torch.ones(128)}, "unread"),
    ):
        save_file({key: each for key, each in (tensors | change).items() if each is not None}, file, {"format": "pt"})
        with pytest.raises(spanwise.SpanwiseError, match=words):
            ranks.loaders[1].load()


def save_adapter(folder, model, **settings):
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)
    get_peft_model(model, config).save_pretrained(folder)
    return folder


def test_an_adapter_is_cut_with_its_layers(tmp_path):
    base = CHECKPOINTS / "gptq-4asymact-dense"
    plain = tiny.tiny_model("qwen2", hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    ranks = Ranks(base, adapter=save_adapter(tmp_path, plain))
    assert_same_logits(ranks.whole.load(), [each.load() for each in ranks.loaders])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "isn't a plain LoRA"),
        ({"modules_to_save": ["norm"]}, "more than the linear layers"),
        ({"target_modules": ["lm_head"]}, "more than the linear layers"),
        ({"init_lora_weights": "olora"}, "changes its base model's weights"),
        (None, "bitsandbytes"),
    ],
)
def test_what_can_not_be_cut_is_refused(settings, words, tmp_path):
    base = tiny.save(tmp_path / "base", model := two_layers())
    options = {"from_pretrained": {"quantization_config": {"load_in_4bit": True}}}
    options = {"adapter": save_adapter(tmp_path / "adapter", model, **settings)} if settings else options
    checkpoint = read_checkpoint(base, LoadOptions(**options))
    with pytest.raises(spanwise.SpanwiseError, match=words):
        require_sliceable(checkpoint, quantization_of(checkpoint))
