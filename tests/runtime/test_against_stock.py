"""Each failure on the stock stack, then its absence with Spanwise."""

import pytest
import torch
from accelerate import dispatch_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import spanwise
import tiny

HALVES = {f"model.layers.{index}": index // 4 for index in range(8)} | dict.fromkeys(
    ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0
)


@pytest.mark.parametrize("fault", ["peer-zeros", "peer-stale", "peer-large", "peer-oneway", "peer-flaky"])
def test_a_broken_link_changes_the_stock_answer_only(llama_folder, fault):
    ids = torch.randint(4, 260, (16, 128), generator=torch.Generator().manual_seed(0))  # 256 KiB of hidden state
    expected = tiny.tiny_model()(ids).logits
    with spanwise.simulate("2xRTX4090", [fault]) as rig, torch.no_grad():
        stock = dispatch_model(tiny.tiny_model(), HALVES)
        assert not all(torch.equal(stock(ids).logits, expected) for _ in range(3))
        rig.copies.clear()
        model, _ = spanwise.load(llama_folder, gpus=[0, 1])
        assert torch.equal(model(ids).logits, expected)
        assert rig.peer_copies == 0


def test_a_kernel_that_needs_its_gpu_to_be_current(llama_folder):
    def with_kernels(model, launches):
        def launch(module, args):
            if args[0].device.index != torch.cuda.current_device():
                raise ValueError("Pointer argument (at 0) cannot be accessed from Triton")
            launches.append(args[0].device.index)

        for layer in model.model.layers:
            layer.mlp.register_forward_pre_hook(launch)
        return model

    with spanwise.simulate("2xRTX4090"):
        with pytest.raises(ValueError, match="Triton"):
            with_kernels(dispatch_model(tiny.tiny_model(), HALVES), [])(tiny.prompt_ids())
        launches = []
        with_kernels(spanwise.load(llama_folder, gpus="all")[0], launches).generate(tiny.prompt_ids(), **tiny.GREEDY)
        assert len(launches) == 8 * 6
        assert set(launches) == {0, 1}


@pytest.mark.slow
def test_smollm_gives_gibberish_only_on_the_stock_stack():
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def answer(model, tokenizer):
        inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to("cuda")
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0])

    with spanwise.simulate("3xRTX4090", ["peer-zeros"]):  # the stock planner leaves the third one empty
        stock = AutoModelForCausalLM.from_pretrained(tiny.SMOLLM, device_map="auto", **tiny.OFFLINE)
        broken = answer(stock, AutoTokenizer.from_pretrained(tiny.SMOLLM))
        right = answer(*spanwise.load(tiny.SMOLLM, gpus=[0, 1]))
    assert "Paris" not in broken
    assert "The capital of France is Paris." in right


def picture_question(processor, path):
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is the shape?"}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    return processor(text=[text], images=[[Image.open(path)]], do_image_splitting=False, return_tensors="pt")


@pytest.mark.slow
def test_the_stock_map_cuts_a_block_of_smolvlm(red_circle):
    inputs = picture_question(AutoProcessor.from_pretrained(tiny.SMOLVLM), red_circle)
    with spanwise.simulate("4xA40"):
        options = {"dtype": torch.float32, "device_map": "auto", **tiny.OFFLINE}
        stock = AutoModelForImageTextToText.from_pretrained(tiny.SMOLVLM, **options)
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            stock.generate(**inputs.to("cuda"), **tiny.GREEDY)


@pytest.mark.slow
def test_smolvlm_answers_with_the_cpus_tokens(machine, red_circle):
    model, processor = spanwise.load(tiny.SMOLVLM, gpus="all", dtype="float32")
    inputs = picture_question(processor, red_circle)
    on_cpu = AutoModelForImageTextToText.from_pretrained(tiny.SMOLVLM, dtype=torch.float32, **tiny.OFFLINE)
    tokens = model.generate(**inputs, **tiny.GREEDY)
    assert tokens.tolist() == on_cpu.generate(**inputs, **tiny.GREEDY).tolist()
    assert "red" in processor.decode(tokens[0, inputs["input_ids"].shape[1] :]).lower()
    assert {weight.device for weight in model.parameters()} == set(machine.devices)
