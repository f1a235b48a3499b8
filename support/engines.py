"""Runs tiny models, which have no tokenizer or processor, through the engine, and makes the logits to compare with."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, models

import spanwise
from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine.core import EngineCore
from spanwise.engine.events import Failed
from spanwise.engine.request import Request
from spanwise.findings import SpanwiseError
from spanwise.frontend.generation import Generation, Stops
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output_processor import OutputProcessor
from spanwise.frontend.prompt import Picture, Prompt, locate_pictures
from spanwise.llm_engine import plan_engine
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.loader import Loader
from spanwise.utils.scoped import patched
from spanwise.worker import sampler
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.speculation.speculator import Speculation
from spanwise.worker.worker import Worker
from support.pictures import digest_of, other_picture, trial_prompt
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
    def __init__(self, model, ranks, example=None, contexts=4, speculation=None, host_cache=None, picture=None):
        """With `picture`, the inputs of a prompt that has one, the model may prefill its pictures one at a time."""
        self.model, self.notes, self._outputs = model, [], {}
        further = False, speculation, host_cache, picture and partial(trial_prompt, picture)
        self.worker = Worker(model, example or {}, contexts, ranks, self.notes.append, *further)
        self.worker.generation_config = None
        self.core = EngineCore(self.worker.new_scheduler(), self.worker)
        self.batching, self.scheduler = self.worker.batching, self.core.scheduler

    @classmethod
    def load(cls, folder, contexts=4, picture=None, **options):
        loader = plan_engine(folder, LoadOptions.of(**{"gpus": "all", "context": context_for(folder)} | options))
        loader.check()
        model = loader.load()
        return cls(
            model,
            RankGroup(loader.plan, None, loader.whole_prompts),
            contexts=contexts,
            speculation=Speculation.planned(loader, model, print),
            picture=picture,
        )

    @classmethod
    def of(cls, model, context=128, contexts=4, speculation=None, kv_cache=None, **further):
        """With no plan, which takes longer than the rest, and ample memory on each GPU."""
        model.generation_config.eos_token_id = None
        indices = range(torch.cuda.device_count())
        gpus = [GpuAllocation(index, "", 0, 0, 1, 2**34, 0, (), graphs=1) for index in indices]
        plan = Plan("", True, "float32", "auto", None, context, batch=1, images=1, device_map={}, gpus=tuple(gpus))
        placed = spanwise.place(model, "all" if gpus else None)
        return cls(placed, RankGroup(replace(plan, kv_cache=kv_cache)), None, contexts, speculation, **further)

    def add(self, inputs, steps=STEPS, emit=None, echo=False, grammar=None, **sampling):
        """Returns its sequence, which also gets `state` and `cached_tokens`. Without `emit`, a failure is raised."""
        prompt = inputs if isinstance(inputs, Prompt) else Prompt(inputs)
        prompt.image_digest = digest_of(prompt.inputs)
        if prompt.image_digest and not prompt.pictures and (apart := self.batching and self.batching.pictures):
            ids = prompt.inputs["input_ids"][0]
            spans = locate_pictures(ids, apart.placeholder, [int((ids == apart.placeholder).sum())])
            prompt.pictures = tuple(Picture(*span, prompt.image_digest) for span in spans)
        request, processor = (
            Request("", SamplingParams(steps, **sampling), echo=echo),
            InputProcessor("tiny", _NO_WORDS, None),
        )
        stops = Stops(request, processor, None)
        generation = Generation.of(request, prompt, processor, stops.tokens, max(self.worker.served_context, CONTEXT))
        sequence = self.worker.add(replace(generation, grammar=grammar))
        self._outputs[sequence.id] = output = OutputProcessor(request, prompt, processor, stops, emit or _raise_failure)
        sequence.state = self.worker.requests[sequence.id]
        sequence.on_start = lambda cached: (setattr(sequence, "cached_tokens", cached), output.start(cached))
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        for output in self.core.step():
            self._outputs[output.id].take(output)

    def finish(self):
        while self.core.busy:
            self.step()

    def answer(self, prompts, steps=STEPS, staggered=True):
        """Greedy answers. Each prompt joins a step after the one before, or else all at once."""
        answers, seen, waiting, start = Answers([]), defaultdict(dict), list(prompts), sampler.start_sampling

        def recording(logits, states, *draw):
            numbers = [n for n, sequence in enumerate(answers.sequences) if sequence.state.sampling in states]
            answers.batched.update(numbers if len(numbers) > 1 else ())
            answers.alone.update(numbers if threading.current_thread() is not caller else ())
            for row, state in zip(logits, states, strict=True):
                seen[id(state.params)][state.length] = row.float().cpu().clone()  # again, after a rejected draft token
            return start(logits, states, *draw)

        caller = threading.current_thread()  # `generate()` has a thread of its own
        with patched(sampler, start_sampling=recording):
            while waiting or self.core.busy:
                for _ in waiting[: 1 if staggered else None]:
                    answers.sequences.append(self.add(waiting.pop(0), steps))
                self.step()
        for state in (sequence.state for sequence in answers.sequences):
            rows = seen[id(state.sampling.params)]
            answers.logits.append(torch.stack([rows[at] for at in range(state.num_generated)]))
        return answers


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


@torch.no_grad()
def reference(model, prompts, steps=STEPS):
    settings = plain_decoding(model) | {"eos_token_id": None, "max_new_tokens": steps}
    settings |= {"return_dict_in_generate": True, "output_scores": True}
    outputs = [model.generate(**getattr(each, "inputs", each), **settings) for each in prompts]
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
