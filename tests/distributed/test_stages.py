"""A model in stages gives one process's logits, or is refused. The ranks are threads here."""

import gc
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import spanwise
import tiny
from compat import habits
from spanwise import SpanwiseError
from spanwise.config import LoadOptions
from spanwise.distributed.rank_info import RankInfo, check_agreement
from spanwise.engine import scheduler
from spanwise.engine.config import Rank
from spanwise.hardware.gpus import describe_gpus
from spanwise.planning.blocks import find_blocks
from spanwise.planning.tracing.split_points import find_split_points
from spanwise.runtime.loader import Loader
from spanwise.worker.rank_group import rpc
from support.engines import as_inputs, reference, saved, text
from support.stages import InStages


def assert_same(staged, prompts, expected, tolerance=1e-4):
    answers = staged.answer(prompts, staggered=False)
    torch.testing.assert_close(answers.logits, expected, rtol=tolerance, atol=tolerance)
    return answers


@pytest.mark.parametrize(
    ("family", "stages"),
    [
        ("longcat_flash", 2),  # two cache layers in each block
        ("qwen3_vl", 3),  # the outer code adds to the hidden state between blocks
        ("gemma3", 3),
        ("qwen3_5", 3),
        ("gemma4", 2),
    ],
)
def test_one_process_s_logits(tmp_path, family, stages):
    prompts, expected = saved(family, tmp_path)
    staged = InStages(tmp_path, stages)
    answers = assert_same(staged, prompts, expected)
    assert (len(answers.batched) > 3, answers.alone) == (True, set())


@pytest.mark.transformers4
def test_steps_overlap_and_each_rank_holds_only_its_own(llama_folder, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 7)
    staged, flights = InStages(llama_folder), []
    update = staged.scheduler.update
    monkeypatch.setattr(
        staged.scheduler, "update", lambda *step: flights.append(len(staged.core._in_flight) + 1) or update(*step)
    )
    for prompts in (text(60), text(1, 1, 1, 2, 3, 4)):  # the chunks of one prompt, then several answers
        flights.clear()
        assert_same(staged, prompts, reference(tiny.tiny_model(), prompts))
        assert max(flights) == 3
    held = [
        [name for name, weight in model.named_parameters() if not weight.is_meta]
        for model in (staged.model, *staged.others)
    ]
    assert all(held)
    assert sorted(name for names in held for name in names) == sorted(tiny.tiny_model().state_dict())


@pytest.mark.transformers4
def test_a_model_s_own_code_with_a_cache_of_tuples(tmp_path):
    folder = habits.save(tmp_path / "habits")
    staged, ids = InStages(folder, trust_remote_code=True), [11, 52, 93]
    prompts = [ids, [*ids, 7, 8], [5]]
    answers = staged.answer(list(map(as_inputs, prompts)))
    assert [each.argmax(-1).tolist() for each in answers.logits] == list(map(habits.answer, prompts))


@pytest.mark.parametrize("variable", ["NOTES['gain']", "TextLayer.last_gain"])
def test_code_that_passes_numbers_between_blocks_in_a_global_is_not_cut(tmp_path, variable):
    source = habits.save(tmp_path / f"habits_{len(variable)}") / "modeling_habits.py"
    code = source.read_text().replace(
        "        if past is not None:", f"        {variable} = self.gain\n        if past:"
    )
    source.write_text(code + "\nNOTES = {}\n")
    with pytest.raises(SpanwiseError, match="shares state with the code around it"):
        InStages(source.parent, trust_remote_code=True)


def test_the_other_ranks_forget_an_answer_s_cache(tmp_path):
    prompts, _ = saved("bart", tmp_path)
    staged = InStages(tmp_path)
    assert staged.answer(prompts).alone
    gc.collect()
    staged.ranks.collective_rpc(rpc(repr))
    assert [list(stage._kept.values()) for stage in staged.stages] == [[each.replacements] for each in staged.stages]


@pytest.mark.parametrize("option", ["quantize", "adapter"])
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")  # an adapter's weights for other ranks
def test_unequal_gpus_with_broken_links(tmp_path, option):
    folder = tiny.save(tmp_path / "base", tiny.tiny_model(num_hidden_layers=12, hidden_size=64))
    options = {"quantize": "8bit"} if option == "quantize" else {"adapter": tmp_path / "lora"}
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(tiny.tiny_model(num_hidden_layers=12, hidden_size=64), lora).save_pretrained(tmp_path / "lora")
    prompts = text(9)
    with spanwise.simulate("T4:16MiB,A100:48MiB", ["peer-zeros"]) as rig:
        staged = InStages(folder, gpus=describe_gpus(), **options)
        first, second = (len(share.blocks) for share in staged.plan.gpus)
        assert second > 2 * first
        assert_same(staged, prompts, reference(spanwise.load(folder, gpus=[1], **options)[0], prompts))
        assert rig.peer_copies == 0


@pytest.mark.parametrize("options", [{"quantize": "4bit"}, {"load_in_8bit": True}, {"load_in_4bit": True}], ids=str)
def test_quantized_on_the_cpu_and_as_stored(tmp_path, options, same_4bit_kernel):
    folder = tiny.save(tmp_path / "plain", tiny.tiny_model(hidden_size=64, num_hidden_layers=4))
    model, prompts = spanwise.load(folder, device_map="cpu", **options)[0], text(9)
    expected = reference(model, prompts)
    assert_same(InStages(folder, 2, **options), prompts, expected, tolerance=1e-3)
    assert_same(InStages(tiny.save(tmp_path / "stored", model), 2), prompts, expected, tolerance=1e-3)


def test_a_hook_on_a_block_runs_once(llama_folder):
    staged, whole = InStages(llama_folder), tiny.tiny_model()
    for model in (whole, staged.model, *staged.others):  # as a model's own constructor would
        for layer in model.model.layers:
            layer.register_forward_hook(lambda module, args, result: result / 2)
    assert_same(staged, text(5, 9), reference(whole, text(5, 9)))


def test_code_that_changes_a_block_as_it_runs_gets_no_answer(llama_folder):
    staged = InStages(llama_folder)
    for layer in staged.model.model.layers:
        layer.self_attn.scaling = 0.1
    with pytest.raises(SpanwiseError, match=r"changes the settings of model\.layers\.7"):
        staged.answer(text(5))


def test_a_failure_names_the_block_on_another_rank(llama_folder):
    staged = InStages(llama_folder)
    staged.others[-1].model.layers[7].mlp.up_proj.weight.data.fill_(torch.nan)
    with pytest.raises(SpanwiseError, match=r"first block to produce them is model\.layers\.7"):
        staged.answer(text(5))


@pytest.mark.parametrize(
    ("family", "group", "stages", "said"),
    [
        ("gemma3n_text", "text", 4, "shares state with .* at most 3"),
        ("rwkv", "text", 2, "shares state with the code around it"),
        ("minimax", "text", 2, "a cache of its own kind"),
        ("cpmant", "text", 2, "its logits change"),
        ("llama", "text", 9, "it has 6 blocks"),
    ],
)
def test_refusals(tmp_path, family, group, stages, said):
    saved(family, tmp_path, group)
    with pytest.raises(SpanwiseError, match=f"(?s){said}"):
        InStages(tmp_path, stages)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.extra = nn.Linear(4, 4), lambda hidden, notes, shared: 0

    def forward(self, hidden, notes, shared):
        return self.inner(hidden) + self.extra(hidden, notes, shared)


def through_a_dict(layers):
    layers[1].extra = lambda hidden, notes, shared: notes.setdefault("kept", hidden * 2)
    layers[3].extra = lambda hidden, notes, shared: notes["kept"]


def through_a_closure(layers):
    aside = []
    layers[1].extra = lambda hidden, notes, shared: aside.append(hidden * 2) or 0
    layers[3].extra = lambda hidden, notes, shared: aside[0]


def by_a_weight(layers):
    layers[3].inner.weight = layers[1].inner.weight


def by_writing_to_an_input(layers):
    layers[2].extra = lambda hidden, notes, shared: shared.add_(1)


@pytest.mark.parametrize(
    ("tie", "cuts"),
    [
        (len, {1, 2, 3, 4}),
        (through_a_dict, {1, 4}),
        (through_a_closure, {1, 4}),
        (by_a_weight, {1, 4}),
        (by_writing_to_an_input, {3, 4}),
    ],
)
def test_no_cut_falls_between_blocks_that_share_state(tie, cuts):
    with torch.device("meta"):
        layers = nn.ModuleList(Layer() for _ in range(5))
    tie(layers)

    def run():
        hidden, notes, shared = torch.ones(4), {}, torch.ones(4)
        for layer in layers:
            hidden = layer(hidden, notes, shared)

    assert find_split_points(layers, find_blocks(layers), run).cuts == cuts


def test_ranks_that_disagree_are_told_how(tmp_path, llama_folder):
    def info(folder, **options):
        options = LoadOptions.of(device_map="cpu", **options)
        told = RankInfo.of(Rank(0, 2, 0, 1, ""), options, Loader.read(str(folder), options)).to_json()
        return RankInfo.from_json(told.encode())

    tuned, first = tiny.tiny_model(), info(llama_folder)
    tuned.model.layers[5].mlp.up_proj.weight.data[0, 0] += 1
    check_agreement([first, info(tiny.save(tmp_path / "copy"))])
    for other, said in (
        (info(tiny.save(tmp_path / "tuned", tuned)), "different checkpoints:\n  model.safetensors: "),
        (
            info(tiny.save(tmp_path / "eps", tiny.tiny_model(rms_norm_eps=0.5))),
            "rms_norm_eps in config.json: 1e-06 against 0.5",
        ),
        (info(llama_folder, trust_remote_code=True), "--trust-remote-code: False against True"),
        (info(llama_folder, dtype="float16"), "--dtype: auto against float16"),
        (replace(first, software=first.software | {"transformers": "4.0"}), r"transformers: \S+ against 4.0"),
        (
            RankInfo.from_json(b'{"host": "new", "software": {"spanwise": "9"}, "news": 1}'),
            r"rank 1 \(on new\) have different versions",
        ),
    ):
        with pytest.raises(SpanwiseError, match=said):
            check_agreement([first, other])

    folders = [habits.save(tmp_path / name) for name in ("code", "changed")]
    with (folders[1] / "modeling_habits.py").open("a") as source:
        source.write("SCALE = 2\n")
    with pytest.raises(SpanwiseError, match=r"modeling_habits\.py: "):
        check_agreement([info(folder, trust_remote_code=True) for folder in folders])
