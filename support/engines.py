"""Runs tiny models, which have no tokenizer or processor, through the engine, and makes the logits to compare with."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import transformers
from tokenizers import Tokenizer, models

from spanwise.config import LoadOptions, SamplingParams
from spanwise.worker import worker as loop
from spanwise.engine.events import Failed
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.prompt import Prompt
from spanwise.engine.request import Request
from spanwise.worker.backends import generate as serial
from spanwise.worker.rank_group import Executor
from spanwise.worker.sampler import sample
from spanwise.frontend.output_processor import Sequence
from spanwise.worker.drafters.setup import Speculation
from spanwise.findings import SpanwiseError
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.loader import Loader
from spanwise.runtime.recording import is_per_token
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.scoped import patched
from support.shrunken import GROUPS, build

STEPS, CONTEXT = 6, 1024
_NO_WORDS = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?")))


@dataclass
class Answers:
    sequences: list
    alone: set = field(default_factory=set)  # the numbers of those that `generate()` answered
    logits: list = field(default_factory=list)  # of each token of each answer
    batched: set = field(default_factory=set)  # and of those that had a token sampled beside another's


class TinyEngine:
    def __init__(self, model, executor, example=None, contexts=4, speculation=None):
        self.model, self.notes = model, []
        self.loop = loop.EngineLoop(model, example or {}, contexts, executor, self.notes.append, False, speculation)

    @classmethod
    def load(cls, folder, contexts=4, **options):
        loader = Loader.prepare(folder, LoadOptions.of(**{"gpus": "all", "context": context_for(folder)} | options))
        loader.check()
        speculation = Speculation(loader.for_draft()) if "speculate" in options else None
        return cls(loader.load(), Executor(loader.plan), contexts=contexts, speculation=speculation)

    def answer(self, prompts, steps=STEPS, staggered=True):
        """Greedy answers. Each prompt joins a step after the one before, or else all at once."""
        answers, seen = Answers([sequence_of(inputs, steps) for inputs in prompts]), defaultdict(list)
        waiting = list(answers.sequences)

        def recording(logits, states, *draw):
            numbers = [n for n, sequence in enumerate(answers.sequences) if sequence.sampling in states]
            answers.batched.update(numbers if len(numbers) > 1 else ())
            answers.alone.update(numbers if self.loop.is_alone else ())
            for row, state in zip(logits, states, strict=True):
                seen[state].append(row.float().cpu().clone())
            return sample(logits, states, *draw)

        with patched(loop, sample=recording), patched(serial, sample=recording):
            while waiting or self.loop.busy:
                for _ in waiting[: 1 if staggered else None]:
                    self.loop.add(waiting.pop(0))
                self.loop.step()
        answers.logits = [torch.stack(seen[sequence.sampling]) for sequence in answers.sequences]
        return answers


def sequence_of(inputs, steps=STEPS, emit=None, echo=False, **sampling):
    """Without `emit`, its failure is raised."""
    prompt = inputs if isinstance(inputs, Prompt) else Prompt(inputs)
    further = [value for name, value in prompt.inputs.items() if not is_per_token(name)]
    prompt.image_digest = b"".join(hashlib.sha256(each.numpy().tobytes()).digest() for each in leaves(further))
    input_processor = InputProcessor("tiny", _NO_WORDS, None)
    return Sequence(
        Request("", SamplingParams(steps, **sampling), echo=echo),
        prompt,
        input_processor,
        None,
        CONTEXT,
        emit or _raise_failure,
    )


def _raise_failure(event):
    if isinstance(event, Failed):
        raise SpanwiseError(*event.findings)


def context_for(folder):
    return min(Loader.read(folder, LoadOptions()).context_limit or CONTEXT, CONTEXT)


def as_inputs(tokens):
    return {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.long)}


def text(*lengths):
    ids = torch.randint(4, 50, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    return [as_inputs(row[:length].tolist()) for row, length in zip(ids, lengths, strict=True)]


def other_picture(inputs):
    """The same tokens, with other pixels."""
    return {name: map_leaves(value, torch.neg) if "pixel_values" in name else value for name, value in inputs.items()}


@torch.no_grad()
def reference(model, prompts, steps=STEPS):
    settings = plain_decoding(model) | {"eos_token_id": None, "max_new_tokens": steps}
    settings |= {"return_dict_in_generate": True, "output_scores": True}
    outputs = [model.generate(**each, **settings) for each in prompts]
    return [torch.cat(output.scores).float().cpu() for output in outputs]


def saved(name, folder, group=None, **settings):
    """Prompts for a tiny copy that is saved in `folder`, and their logits on the CPU. Any with pictures come last."""
    model, inputs = build(name, group, **settings)
    # With no token that ends an answer or is ruled out.
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=0)
    model.save_pretrained(folder)
    model = Loader.prepare(folder, LoadOptions.of(device_map="cpu")).load()
    prompts = text(5, 50, 9)
    prompts.append(as_inputs([*prompts[1]["input_ids"][0, :37].tolist(), 7, 8, 9]))
    if group != "text" and name in GROUPS["vision"]:
        inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
        try:
            reference(model, prompts[:1], steps=1)
        except (TypeError, ValueError, AttributeError):  # it takes no prompt without a picture
            prompts = []
        assert inputs["input_ids"].shape[1] + STEPS < CONTEXT, "its picture takes too many tokens"
        prompts += [inputs, other_picture(inputs), inputs]
    return prompts, reference(model, prompts)
