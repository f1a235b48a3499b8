"""A lost copy that shows only in what a log prints, and logs that merely look like one."""

import pytest

from diagnostics.logs.wrappings import WRAPPINGS
from spanwise.diagnostics.logs import explain

STALE = 4394738908445818624  # four bfloat16 values
BANGS, HASHES = "!" * 24, "#" * 24
CALL = "fwd(): incompatible function arguments. The following argument types are supported:\n 1. (arg0: torch.Tensor)\n"
ARGUMENTS = f" device='cuda:2', dtype=torch.bfloat16), None, {STALE}, 0.125, True"
SOURCE = ">>> w\ntensor([3., 4.], device='cuda:0')\n"


def dump(rows):
    return "Invoked with: tensor([[0.5, 0.25],\n" + "".join(f" [0.{row:04}, -0.1250],\n" for row in range(rows))


LOST = {
    "logged, not raised": f"WARNING skipping page 3: {CALL}{dump(5)}{ARGUMENTS}",
    "long dump": f"TypeError: {CALL}{dump(260)}{ARGUMENTS}",
    "another rank in between": f"TypeError: {CALL}{dump(3)}worker 0 is idle\n{ARGUMENTS}",
    "start scrolled away": f" [0.5, 0.25]],\n{ARGUMENTS}",
    "keyword": f"TypeError: {CALL}{dump(3)} device='cuda:1'); kwargs: max_len={STALE}, causal=True",
    "caught index": f"could not caption a.jpg: index {STALE} is out of bounds for dimension 0 with size 9",
    "printed by an assert": f"AssertionError: bad lengths tensor([0, 7,\n 9, 12,\n {STALE}], device='cuda:1')",
    "answer": f"A pair of A6000s. No matter what I type:\n> Tell me a joke\n{BANGS}",
    "two answers": f"2x3090, and whatever I say:\n> Hi\n{BANGS}\n> Name a river\n{BANGS}",
    "labelled answers": f"Split over three cards.\nUser: Hi\nAssistant: {BANGS}\nUser: Well?\nAssistant: {BANGS}",
    "answer in JSON": f'tensor_parallel_size=2\n{{"role": "assistant", "content": "{BANGS}"}}',
    "letters": f"Dual 4060 Ti. The reply to everything is\n{'G' * 30}",
    "other values": f"{SOURCE}>>> w.cuda(1)\ntensor([0.7312, -1.0000], device='cuda:1')",
    "nan": f"{SOURCE}>>> v = w.to(\"cuda:3\")\n>>> v\ntensor([nan, 4.], device='cuda:3')",
    "back to the first": "In [2]: k\nOut[2]: tensor([7, 8], device='cuda:1')\n"
    "In [3]: k.to(0)\nOut[3]: tensor([1065353216, 8], device='cuda:0')",
    "script": "print(w)\nprint(w.to('cuda:1'))\ntensor([3., 4.], device='cuda:0')\ntensor([9., 1.], device='cuda:1')",
    "denormals": ">>> w.to('cuda:1')\ntensor([[1.4013e-45, 0.0000e+00],\n [4.5e-41, 0.0000e+00]], device='cuda:1')",
}
NOT_LOST = {
    "an id after the error": f"ERROR {CALL}{dump(3)} device='cuda:0'), 16, True\nfinished request {STALE}",
    "ids much later": f"ERROR {CALL}{dump(3)}" + "".join(f"step {n} done\n" for n in range(20)) + f"[{STALE}, 5]",
    "a seed": f"TypeError: {CALL}{dump(3)} device='cuda:1'); kwargs: seed={STALE}, causal=True",
    "hashes": f"Two GPUs. The keys are tensor([{STALE}], device='cuda:1')",
    "a notice": f"Two A40s, and replies come quickly.\n{BANGS}\nA new version is out\n{BANGS}",
    "a warning": f"Both GPUs answer.\n{BANGS} WARNING: the key is the default one",
    "a heading": f"Two cards. Output:\n{HASHES}\n# Results\n{HASHES}\naccuracy 0.9",
    "a progress bar": f"Generating on two GPUs: 100%|{HASHES}| 4/4",
    "impatience": f"Which power supply for two 4090s? Please answer{BANGS}",
    "one GPU": f"On my 4090, whatever I ask:\n{BANGS}",
    "float16": f"Two 3090s in float16. Output: {BANGS}",
    "arrived": f"{SOURCE}>>> w.to('cuda:1')\ntensor([3., 4.], device='cuda:1')",
    "rounded": ">>> w = torch.tensor([0.123456], device='cuda:0')\n>>> w.to(1)\ntensor([0.1235], device='cuda:1')",
    "computed after": f"{SOURCE}>>> w.to('cuda:1') * 2\ntensor([6., 8.], device='cuda:1')",
    "computed before": f"{SOURCE}>>> w += 1\n>>> w.to('cuda:1')\ntensor([4., 5.], device='cuda:1')",
    "in a call": f"{SOURCE}>>> torch.neg(w.to('cuda:1'))\ntensor([-3., -4.], device='cuda:1')",
    "assigned again": f"{SOURCE}>>> w = u\n>>> w.to('cuda:1')\ntensor([4., 5.], device='cuda:1')",
    "another variable": f"{SOURCE}>>> u.to('cuda:1')\ntensor([5., 6.], device='cuda:1')",
    "never filled": ">>> e = torch.empty(2)\n>>> e.to('cuda:1')\ntensor([1.4013e-45, 0.0000e+00], device='cuda:1')",
    "probabilities": ">>> z.to('cuda:1').softmax(0)\ntensor([1.0000e+00, 1.4013e-45], device='cuda:1')",
}


def causes(log):
    return [finding.cause for finding in explain(log)]


@pytest.mark.parametrize("name", LOST)
def test_it_is_found(name):
    for wrapping in ("plain", "flattened", "json", "torchrun"):
        assert causes(WRAPPINGS[wrapping](LOST[name]))[:1] == ["peer-copy"], wrapping


@pytest.mark.parametrize("name", NOT_LOST)
def test_no_false_alarm(name):
    for wrapping in ("plain", "flattened"):
        assert "peer-copy" not in causes(WRAPPINGS[wrapping](NOT_LOST[name])), wrapping


def test_a_dump_too_long_to_parse_whole():
    assert str(STALE) in explain(f"item 4 failed: {CALL}{dump(12_000)}{ARGUMENTS}")[0].message


def test_a_long_line_is_not_cut_within_the_integer():
    line = f"TypeError: {CALL}Invoked with: tensor([{'0.5, ' * 394}0.5]), {STALE}, True"
    assert line.splitlines()[-1].index(str(STALE)) in range(1982, 2000)
    assert causes(line) == ["peer-copy"]
