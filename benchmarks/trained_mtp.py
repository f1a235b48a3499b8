"""The acceptance rate and the steps a token of a tiny hybrid that was trained with its MTP head, on the CPU.

    python -m benchmarks.trained_mtp [FOLDER]

Unless FOLDER has the model from an earlier run, it is trained first, which takes one core about four minutes. Prompts
are from held-out files, and are answered one at a time. Every answer must equal that of `--speculate none`.

With default options the engine chooses each step's depth by its own timing. So small a model's step is all overhead,
and a pass of its head costs nearly as much, so drafts seldom pay. At a fixed depth, the engine's acceptance rates are
set beside those that the trained head gives by teacher forcing. A tiny model's greedy text falls into loops, which any
head guesses. So there is also the share of repeated tokens, and the acceptance rate outside them.
"""

import os
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import mean

import torch
from transformers import AutoTokenizer

import spanwise
from benchmarks.trained_hybrid import Hybrid, read_texts, train
from spanwise.utils.scoped import patched
from spanwise.worker.speculation.mtp import MtpDrafter
from spanwise.worker.worker import Worker
from support.speculation import fixed_depth

PROMPT, ANSWER, DEPTH = 96, 128, 3
REPEAT = 4  # a token is repeated if it ends so many that have come before
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature 0.7, top-p 0.8, top-k 20 (Qwen's)": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 1},
    "temperature 1": {"temperature": 1, "seed": 1},
}


@dataclass
class Run:
    sequences: list = field(default_factory=list)
    drafts: list = field(default_factory=list)  # each with its sequence, and the length that this had
    steps: int = 0  # with those of prefill
    seconds: float = 0

    @property
    def texts(self):
        return [each.tokens for each in self.sequences]

    @property
    def new_tokens(self):
        return sum(len(each.tokens) - each.prompt_length for each in self.sequences)


@contextmanager
def recording():
    run, add, execute, propose = Run(), Worker.add, Worker.execute, MtpDrafter.propose

    def adding(self, generation):
        run.sequences.append(add(self, generation))
        return run.sequences[-1]

    def executing(self, batch):
        run.steps += bool(batch.rows)
        return execute(self, batch)

    def proposing(self, sequences, locations, depth):
        drafts = propose(self, sequences, locations, depth)
        run.drafts += [(each, len(each.tokens), draft) for each, draft in zip(sequences, drafts, strict=True)]
        return drafts

    with patched(Worker, add=adding, execute=executing), patched(MtpDrafter, propose=proposing):
        start = time.perf_counter()
        yield run
        run.seconds = time.perf_counter() - start


def answer(engine, prompts, settings):
    with recording() as run:
        for prompt in prompts:
            [result] = engine.generate([prompt], max_tokens=ANSWER, **settings)
            assert "error" not in result, result
    return run


@torch.no_grad()
def teacher_forced(hybrid, tokens):
    """The likeliest tokens by the length of a prefix: the model's next one, and the head's draft."""
    own, *drafted = (each[0].argmax(-1).tolist() for each in hybrid(torch.tensor([tokens + [0] * DEPTH]), DEPTH))
    return dict(enumerate(own, 1)), dict(enumerate(zip(*drafted, strict=True), 2))


def accepted(draft, actual):
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(draft, actual, strict=False))])


def by_depth(counts):
    """From each draft's accepted tokens, the acceptance rate at each depth once the tokens before it were accepted."""
    reached = [sum(count >= depth for count in counts) for depth in range(DEPTH + 1)]
    return " ".join(f"{reached[depth + 1] / max(reached[depth], 1):.1%}" for depth in range(DEPTH))


def repeats(tokens):
    """For each token, whether it is repeated."""
    runs, first = [tuple(tokens[max(end - REPEAT, 0) : end]) for end in range(1, len(tokens) + 1)], {}
    return [first.setdefault(run, index) < index for index, run in enumerate(runs)]


def report(hybrid, plain, default, fixed):
    assert plain.texts == default.texts == fixed.texts, "drafts have changed an answer"
    forced = {each: teacher_forced(hybrid, each.tokens)[1] for each in fixed.sequences}
    whole = [(each, at, draft) for each, at, draft in fixed.drafts if at + DEPTH <= len(each.tokens)]
    own = [accepted(draft, each.tokens[at:]) for each, at, draft in whole]
    predicted = [accepted(forced[each][at], each.tokens[at:]) for each, at, _ in whole]
    answers = [(each, at, is_repeat) for each in forced for at, is_repeat in enumerate(repeats(each.tokens))]
    answers = [(each, at, is_repeat) for each, at, is_repeat in answers if at > each.prompt_length]
    fresh = [forced[each][at][0] == each.tokens[at] for each, at, is_repeat in answers if not is_repeat]
    print(f"  {plain.new_tokens} tokens, {1 - len(fresh) / len(answers):.0%} of them repeated")
    for name, run in {"--speculate none": plain, "default options": default, f"depth {DEPTH}": fixed}.items():
        print(f"  {name}: {run.steps / run.new_tokens:.2f} steps a token, {run.new_tokens / run.seconds:.0f} tokens/s")
    print(f"  acceptance by depth: {by_depth(own)} in the engine, {by_depth(predicted)} by teacher forcing")
    print(f"  at depth 1, by teacher forcing, for tokens that aren't repeated: {mean(fresh):.1%}", flush=True)


def report_real_text(hybrid, passages):
    """This has no loops of the model's making."""
    agreements = []
    for tokens in passages:
        own, drafts = teacher_forced(hybrid, tokens)
        agreements += [drafts[at][0] == own[at] for at in range(PROMPT, len(tokens))]
    repeated = mean(each for tokens in passages for each in repeats(tokens)[PROMPT:])
    print(f"held-out text: {repeated:.0%} repeated; the head's first token is the model's for {mean(agreements):.1%}")


def main(folder="~/.cache/spanwise/benchmarks/trained-mtp"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = Path(folder).expanduser()
    if not (folder / "model.safetensors").exists():
        train(folder)
    hybrid, tokenizer = Hybrid.load(folder), AutoTokenizer.from_pretrained(folder)
    files = [tokens for tokens in tokenizer(read_texts()[1]).input_ids if len(tokens) > 2 * (PROMPT + ANSWER)]
    passages = [tokens[len(tokens) // 2 :][: PROMPT + ANSWER] for tokens in files]
    report_real_text(hybrid, passages)
    prompts = tokenizer.batch_decode([tokens[:PROMPT] for tokens in passages])
    with spanwise.Engine(folder, speculate="none") as without, spanwise.Engine(folder) as drafting:
        for name, settings in SETTINGS.items():
            print(f"{name}, {len(prompts)} prompts")
            plain, default = (answer(engine, prompts, settings) for engine in (without, drafting))
            with fixed_depth(DEPTH):
                report(hybrid, plain, default, answer(drafting, prompts, settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
