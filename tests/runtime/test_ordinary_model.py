"""A loaded model does whatever a transformers model does."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import spanwise
import tiny

pytestmark = pytest.mark.transformers4
PADDED = {"input_ids": [[0, 0, 7, 8, 9], [5, 6, 7, 8, 9]], "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]}


@pytest.fixture
def model(machine, llama_folder):
    return spanwise.load(llama_folder, gpus="all")[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_generate_with_a_padded_batch_from_any_device(machine, model, options):
    batch = {name: torch.tensor(rows) for name, rows in PADDED.items()}
    expected = tiny.tiny_model().generate(**batch, **tiny.GREEDY, **options)
    for device in (torch.device("cpu"), machine.devices[0], machine.devices[-1]):
        tokens = model.generate(**{name: rows.to(device) for name, rows in batch.items()}, **tiny.GREEDY, **options)
        assert tokens.device == device
        assert tokens.tolist() == expected.tolist()


def test_sampling_is_that_of_one_gpu(model):
    def sample(model):
        torch.manual_seed(3)
        return model.generate(tiny.prompt_ids().cuda(), max_new_tokens=8, do_sample=True, top_p=0.9).tolist()

    assert sample(model) == sample(tiny.tiny_model().cuda())


def test_hidden_states_come_back_and_the_cache_stays(machine, model):
    expected = tiny.tiny_model()(tiny.prompt_ids(), output_hidden_states=True)
    output = model(tiny.prompt_ids().cuda(), output_hidden_states=True)
    machine.assert_same(output.hidden_states, expected.hidden_states)
    assert {state.device for state in output.hidden_states} == {machine.devices[0]}
    places = [layer.mlp.up_proj.weight.device for layer in model.model.layers]
    assert [keys.device for keys, *_ in output.past_key_values] == places


def test_the_inner_model_and_a_single_block_can_be_called(machine, model):
    expected = tiny.tiny_model().model(tiny.prompt_ids()).last_hidden_state
    machine.assert_same(model.model(tiny.prompt_ids()).last_hidden_state, expected)
    rotary = model.model.rotary_emb(expected.cuda(), torch.arange(5).cuda()[None])
    assert model.model.layers[-2](expected, position_embeddings=rotary)[0].shape[-2:] == expected.shape[-2:]


def test_pipeline(machine, model):
    def complete(model, **options):
        return pipeline("text-generation", model, tokenizer=tiny.byte_tokenizer(), **options)("Hello", **tiny.GREEDY)

    assert complete(model) == complete(tiny.tiny_model(), device="cpu")
    assert {weight.device for weight in model.parameters()} == set(machine.devices)


def test_save_pretrained_and_deepcopy(machine, model, tmp_path):
    model.save_pretrained(tmp_path)
    expected = tiny.tiny_model()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), expected.state_dict(), rtol=0, atol=0)
    twin = copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    machine.assert_same(twin(tiny.prompt_ids()).logits, expected(tiny.prompt_ids()).logits)


def test_several_threads_at_once(model):
    prompts = [tiny.prompt_ids() + shift for shift in range(4)]
    expected = [tiny.tiny_model().generate(prompt, **tiny.GREEDY).tolist() for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: model.generate(prompt, **tiny.GREEDY).tolist(), prompts)) == expected


def test_tied_weights_stay_tied_and_the_main_device_is_the_first_gpu_named(tmp_path):
    expected = tiny.tiny_model(tie_word_embeddings=True)
    with spanwise.simulate("3xT4:4MiB", ["peer-zeros"]) as rig:
        model, _ = spanwise.load(tiny.save(tmp_path, expected), gpus=[2, 1])
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.device.index == 2
        assert torch.equal(model(tiny.prompt_ids()).logits, expected(tiny.prompt_ids()).logits)
        assert rig.peak_memory[0] == 0


def test_memory_and_tensor_methods_are_given_back(llama_folder):
    with spanwise.simulate("2xT4") as rig:
        model, _ = spanwise.load(llama_folder, gpus="all")
        model.generate(tiny.prompt_ids(), **tiny.GREEDY)
        assert "copy_" in vars(torch.Tensor)
        del model
        gc.collect()
        assert rig.live_memory == {0: 0, 1: 0}
        assert "copy_" not in vars(torch.Tensor)


@pytest.mark.parametrize("layers", [8, 40])
def test_moves_for_each_token_do_not_grow_with_depth(layers):
    with spanwise.simulate("4xA40") as rig:
        model = spanwise.place(tiny.tiny_model(num_hidden_layers=layers), gpus="all")

        def arrivals(tokens):
            rig.copies.clear()
            model.generate(tiny.prompt_ids().cuda(), min_new_tokens=tokens, max_new_tokens=tokens)
            return sum(count for (_, target), count in rig.copies.items() if target == "cpu")

        assert 4 <= (arrivals(6) - arrivals(2)) / 4 <= 5 * 4
