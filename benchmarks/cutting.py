"""Every architecture in the installed transformers, cut into stages and compared with `generate()` in one process.

    python benchmarks/cutting.py [NAME ...]

Each rank plans and loads as it does in a server, but they are threads here, and trips go between them without gloo.
Exits 1 if any model answers wrongly or crashes; being refused is allowed.
"""

import pickle
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from tokenizers import Tokenizer, models

from shrunken import GROUPS, build, reason
from spanwise import SpanwiseError
from spanwise.engine.draft import Draft
from spanwise.engine.failures import failure_of
from spanwise.engine.messages import Message, Request, Sampling
from spanwise.engine.pipeline.proof import prove_cache
from spanwise.engine.pipeline.ring import Ring
from spanwise.engine.pipeline.stage import Stage
from spanwise.engine.prompts import Prompt, Prompter
from spanwise.engine.scheduler import Scheduler
from spanwise.machine.gpus import Gpu
from spanwise.options import Options
from spanwise.planning.stages import CPU, as_one_machine, part_of
from spanwise.runtime.loading import Loader

STEPS, CONTEXT = 4, 1024
_NO_WORDS = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?")))


class Piped:
    """A checkpoint in stages, each of which has one of `gpus`, or by default the CPU."""

    def __init__(self, folder, stages=3, gpus=None, **options):
        holdings = [[gpu] for gpu in gpus or [Gpu(CPU, "CPU", (8, 0), 2**33, 2**33)] * stages]
        options, machine = Options.of(gpus="all", context=CONTEXT, **options), as_one_machine(holdings)
        whole = Loader.planned(Loader.read(folder, options), machine)
        whole.check()
        self.plan = whole.plan
        home, *parts = (part_of(whole.plan, holdings, rank) for rank in range(len(holdings)))
        self.others = [Loader.assigned(Loader.read(folder, options), machine, part).load() for part in parts]
        self.stages = [Stage(model, part) for model, part in zip(self.others, parts, strict=True)]
        self.model, self._thread = Loader(whole.checkpoint, home, whole.demand).load(), ThreadPoolExecutor(1)
        self.ring = Ring(len(holdings), lambda trip: self._thread.submit(self._go_round, trip))
        self.ring.adopt(self.model, whole.demand.stack_names, home.device_map)
        with torch.no_grad():
            self.scheduler = Scheduler(self.model, home, 4, lambda note: None, _reraise, self.ring)
            if whole.checkpoint.takes_images or not self.scheduler.batches:
                prove_cache(self.model, whole.checkpoint.name, CONTEXT)

    @torch.inference_mode()
    def logits(self, prompts, steps=STEPS):
        """Those of each token of each greedy answer. The prompts are all sent at once."""
        drafts = [_Noting(inputs, steps) for inputs in prompts]
        self.scheduler.waiting.extend(drafts)
        while self.scheduler.busy:
            self.scheduler.step()
        return [torch.stack(draft.seen) for draft in drafts]

    @torch.inference_mode()
    def _go_round(self, trip):
        for stage in self.stages:
            trip = pickle.loads(pickle.dumps(trip))
            try:
                stage.serve(trip)
            except Exception as error:
                trip.failure = failure_of(error, debug=False).findings
        self.ring.arrived(trip)


class _Noting(Draft):
    def __init__(self, inputs, steps):
        message = Message("user", "", (b"picture",) if len(inputs) > 2 else ())
        request, prompter = Request((message,), Sampling(steps)), Prompter("tiny", _NO_WORDS, None)
        super().__init__(request, Prompt(inputs), prompter, None, CONTEXT, lambda event: None)
        self.seen = []

    def advance(self, logits, likeliest=None):
        self.seen.append(logits.float().cpu().clone())
        return super().advance(logits, likeliest)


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
    model = Loader.prepare(folder, Options.of(context=CONTEXT, device_map="cpu")).load()
    prompts = text(5, 50, 9)
    if group != "text" and name in GROUPS["vision"]:
        assert inputs["input_ids"].shape[1] + STEPS < CONTEXT, "its picture takes too many tokens"
        prompts.append({"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs)
    return prompts, reference(model, prompts)


def outcome(name, group, folder):
    try:
        prompts, expected = saved(name, folder, group)
    except Exception as error:
        return "not built", reason(error)
    try:
        try:
            piped = Piped(folder)
        except SpanwiseError:
            piped = Piped(folder, 2)
    except SpanwiseError as error:
        return "refused", error.findings[0].message.replace(folder, name)
    torch.testing.assert_close(piped.logits(prompts), expected, rtol=1e-3, atol=1e-3)
    return "matches", "batched" if piped.scheduler.batches else "one at a time"


def main(names):
    counts = Counter()
    for group in ("text", "vision"):
        for name in [name for name in GROUPS[group] if name in names or not names]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    verdict, detail = outcome(name, group, folder)
                except Exception as error:
                    verdict, detail = "FAILS", reason(error)
            counts[group, verdict] += 1
            print(f"{group} {name}: {verdict}: {detail}", flush=True)
    print(*(f"{group} {verdict}: {count}" for (group, verdict), count in sorted(counts.items())), sep="\n")
    return any(verdict == "FAILS" for _, verdict in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sys.exit(main(sys.argv[1:]))
