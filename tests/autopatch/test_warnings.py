"""What the protection says about the things that it doesn't cover."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import spanwise
import tiny
from spanwise.diagnostics.logs import explain_under_run
from spanwise.diagnostics.logs.advice import ADVICE, advice_for


@pytest.mark.transformers4
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_is_said_once_to_be_outside_the_plan(rig, llama_folder, caplog, checkpointing):
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    model = AutoModelForCausalLM.from_pretrained(llama_folder, device_map="auto")
    logits = model(tiny.prompt_ids()).logits
    assert "budget" not in caplog.text
    if checkpointing:
        model.gradient_checkpointing_enable()
        torch.optim.SGD(model.parameters())
    logits.sum().backward()
    assert caplog.text.count("the plan doesn't budget training") == 1
    assert ("gradient_checkpointing_enable" in caplog.text) != checkpointing


def test_advice_never_names_what_the_user_is_doing(monkeypatch):
    for cause in ADVICE:
        assert "spanwise run" not in str(advice_for(cause, {"run"}))
        for taken in ({"no-nccl-p2p"}, {"no-nccl-p2p", "run"}):
            assert "NCCL_P2P_DISABLE" not in str(advice_for(cause, taken))
    error = (
        "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
    )
    (plain,) = spanwise.explain(error)
    assert "spanwise run" in plain.fix
    assert "spanwise run" in spanwise.explain(f"{error}\n{plain}")[0].fix
    assert "spanwise run" not in spanwise.explain(f"$ spanwise run script.py\n{error}")[0].fix
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    (finding,) = explain_under_run("In generate():\nRuntimeError: CUDA error: device-side assert triggered")
    assert "BLOCKING" not in str(finding)
