"""What has been loaded is what was planned, and stays so."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import spanwise
import tiny

pytestmark = pytest.mark.transformers4

CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "casting"

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        {}
"""
CASTS = {
    "as Qwen 1 does": "if config.bf16: self.model.bfloat16(), self.lm_head.bfloat16()",
    "to the config's dtype": "self.to(config.torch_dtype)",
    "whatever the config says": "self.to(torch.bfloat16)",
    "layer by layer": "self.lm_head = torch.nn.Linear(32, 260, bias=False, dtype=torch.bfloat16)",
}


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("cast", CASTS)
def test_a_constructor_that_casts_the_model(tmp_path, cast, dtype):
    folder = tiny.save(tmp_path / f"casting_{abs(hash((cast, dtype)))}", tiny.tiny_model().bfloat16())
    (folder / "casting.py").write_text(CODE.format(CASTS[cast]))
    classes = {"AutoConfig": "casting.Config", "AutoModelForCausalLM": "casting.Model"}
    fields = {"model_type": "casting", "auto_map": classes, "bf16": True, "fp16": False, "fp32": False}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    with spanwise.simulate("2xT4"):
        options = {"gpus": "all", "dtype": dtype, "trust_remote_code": True}
        plan, (model, _) = spanwise.plan(folder, **options), spanwise.load(folder, **options)
        assert plan.dtype == dtype.replace("auto", "float16")
        assert {weight.dtype for weight in model.parameters()} == {getattr(torch, plan.dtype)}
        assert model(tiny.prompt_ids()).logits.isfinite().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.model.norm.bfloat16(), "dtype-unsupported"),
        (lambda model: model.model.norm.to("meta"), "device-map"),
        (lambda model: setattr(model, "lm_head", torch.nn.Linear(32, 260, False, "cuda")), "should be tied"),
        (lambda model: model.register_buffer("table", torch.ones(5 << 20, device="cuda")), "out-of-memory"),
    ],
)
def test_a_model_that_differs_from_its_plan_is_refused(tmp_path, monkeypatch, change, cause):
    tiny.save(tmp_path, tiny.tiny_model(tie_word_embeddings=True))
    from_pretrained = LlamaForCausalLM.from_pretrained

    def changed(cls, *args, **kwargs):
        change(model := from_pretrained(*args, **kwargs))
        return model

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", classmethod(changed), raising=False)
    with spanwise.simulate("T4"), pytest.raises(spanwise.SpanwiseError, match=cause):
        spanwise.load(tmp_path, max_memory="10MiB")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_copied_over_the_weights_changes_nothing(tmp_path, name):
    ours, theirs = tiny.save(tmp_path / "ours"), tiny.save(tmp_path / "theirs", tiny.tiny_model(initializer_range=0.5))
    for folder in (ours, theirs) if name.endswith(".bin") else ():
        torch.save(AutoModelForCausalLM.from_pretrained(folder, **tiny.OFFLINE).state_dict(), folder / name)
        (folder / "model.safetensors").unlink()
    model, _ = spanwise.load(ours, device_map="cpu")
    shutil.copyfile(theirs / name, ours / name)
    assert torch.equal(model(tiny.prompt_ids()).logits, tiny.tiny_model()(tiny.prompt_ids()).logits)


def test_loads_in_several_threads(tmp_path):
    folder = tiny.save(tmp_path, tiny.tiny_model(tie_word_embeddings=True))

    def load(dtype):
        return spanwise.load(folder, device_map="cpu", dtype=dtype)[0]

    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(load, [torch.float32, torch.bfloat16] * 4))
    models.append(AutoModelForCausalLM.from_pretrained(folder, **tiny.OFFLINE))
    assert all(model.lm_head.weight is model.model.embed_tokens.weight for model in models)
    assert [model.dtype for model in models] == [torch.float32, torch.bfloat16] * 4 + [torch.float32]
    assert torch.get_default_dtype() == torch.float32
