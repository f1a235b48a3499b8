"""Runs a checkpoint as a pipeline whose ranks are threads, and makes the prompts and logits to compare it with."""

import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from tokenizers import Tokenizer, models

from spanwise.config import LoadOptions, SamplingParams
from spanwise.distributed.cache_check import check_cache_across_stages
from spanwise.distributed.executor import PipelineExecutor
from spanwise.distributed.stage import Stage
from spanwise.engine import serial
from spanwise.engine.batching import batcher
from spanwise.engine.failures import failure_of
from spanwise.engine.input_processor import InputProcessor, Prompt
from spanwise.engine.request import Message, Request
from spanwise.engine.sampler import sample
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence
from spanwise.hardware.gpus import Gpu
from spanwise.planning.pipeline import CPU, merge_ranks, plan_for_rank
from spanwise.runtime.loader import Loader
from spanwise.utils.scoped import patched
from support.shrunken import GROUPS, build

STEPS, CONTEXT = 4, 1024
_NO_WORDS = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?")))


class InStages:
    """A checkpoint in stages, each of which has one of `gpus`, or by default the CPU."""

    def __init__(self, folder, stages=3, gpus=None, **options):
        gpus_by_rank = [[gpu] for gpu in gpus or [Gpu(CPU, "CPU", (8, 0), 2**33, 2**33)] * stages]
        options, machine = LoadOptions.of(gpus="all", context=CONTEXT, **options), merge_ranks(gpus_by_rank)
        whole = Loader.for_gpus(Loader.read(folder, options), machine)
        whole.check()
        self.plan = whole.plan
        first, *parts = (plan_for_rank(whole.plan, gpus_by_rank, rank) for rank in range(len(gpus_by_rank)))
        self.others = [Loader.for_plan(Loader.read(folder, options), machine, part).load() for part in parts]
        self.stages = [Stage(model, part) for model, part in zip(self.others, parts, strict=True)]
        self.model, self._thread = Loader(whole.checkpoint, first, whole.needs).load(), ThreadPoolExecutor(1)
        self.executor = PipelineExecutor(
            len(gpus_by_rank), lambda microbatch: self._thread.submit(self._run_followers, microbatch)
        )
        self.executor.attach(self.model, whole.needs.stack_names, first.device_map)
        with torch.no_grad():
            self.scheduler = Scheduler(self.model, first, 4, lambda note: None, _reraise, self.executor)
            if whole.checkpoint.takes_images or not self.scheduler.batches:
                check_cache_across_stages(self.model, whole.checkpoint.name, CONTEXT)

    @torch.inference_mode()
    def logits(self, prompts, steps=STEPS):
        """Those of each token of each greedy answer. The prompts are all sent at once."""
        sequences, seen = [_sequence(inputs, steps) for inputs in prompts], defaultdict(list)

        def recording(logits, states):
            for row, state in zip(logits, states, strict=True):
                seen[state].append(row.float().cpu().clone())
            return sample(logits, states)

        self.scheduler.waiting.extend(sequences)
        with patched(batcher, sample=recording), patched(serial, sample=recording):
            while self.scheduler.busy:
                self.scheduler.step()
        return [torch.stack(seen[sequence.sampling]) for sequence in sequences]

    @torch.inference_mode()
    def _run_followers(self, microbatch):
        for stage in self.stages:
            microbatch = pickle.loads(pickle.dumps(microbatch))
            try:
                stage.serve(microbatch)
            except Exception as error:
                microbatch.failure = failure_of(error, debug=False).findings
        self.executor.on_returned(microbatch)


def _sequence(inputs, steps):
    message = Message.of("user", "", (b"picture",) if len(inputs) > 2 else ())
    request, input_processor = Request((message,), SamplingParams(steps)), InputProcessor("tiny", _NO_WORDS, None)
    return Sequence(request, Prompt(inputs), input_processor, None, CONTEXT, lambda event: None)


def _reraise(error):
    raise error


def text(*lengths):
    ids = torch.randint(4, 50, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row[None, :n], "attention_mask": torch.ones(1, n).long()}
        for row, n in zip(ids, lengths, strict=True)
    ]


@torch.no_grad()
def reference(model, prompts, steps=STEPS):
    settings = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "max_new_tokens": steps}
    outputs = [model.generate(**each, **settings, return_dict_in_generate=True, output_scores=True) for each in prompts]
    return [torch.cat(output.scores).float().cpu() for output in outputs]


def saved(name, folder, group=None, **settings):
    """Prompts for a tiny copy that is saved in `folder`, and their logits in one process."""
    model, inputs = build(name, group, **settings)
    model.generation_config = transformers.GenerationConfig()  # with no token that ends an answer or is ruled out
    model.save_pretrained(folder)
    model = Loader.prepare(folder, LoadOptions.of(context=CONTEXT, device_map="cpu")).load()
    prompts = text(5, 50, 9)
    if group != "text" and name in GROUPS["vision"]:
        assert inputs["input_ids"].shape[1] + STEPS < CONTEXT, "its picture takes too many tokens"
        prompts.append({"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs)
    return prompts, reference(model, prompts)
