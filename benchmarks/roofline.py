"""A large model's speed by the roofline, from the simulator's counts of the engine's own steps. It is an estimate.

    python -m benchmarks.roofline CONFIG_FOLDER [--cards RTX3090 P40 T4] [--rows 1 5 16 64] [--quantize 4bit] [--ops 8]
                                                [--prompt 2048] [--kv-cache 8bit] [--mtp 1 2 3 4] [--acceptance 0.75]
                                                [--tensor-parallel 2]

The engine runs two periods of the layers at full width, with hollow weights, and the second stands for all the later
ones. Each kernel takes its bytes at the card's bandwidth or its FLOPs at its peak, whichever is longer, and a fixed
time more. The host's time isn't counted. A decode step includes its sampling, with top-k and top-p. Its share of the
bandwidth counts only what it must read: the stored weights of the blocks, the chosen experts and the head, the keys,
and the recurrent states.

With --mtp, a second engine drafts with the model's MTP head, at each of those depths. Its step has the head's passes,
the verifying pass with the states that it keeps, and the sampling of every position. That costs the same whatever is
accepted, so the gain follows from --acceptance: the chance of each draft token, once those before it are accepted.

With --tensor-parallel, real ranks then run on so many of each card, and rank 0's steps are counted, with the reported
cost of each collective. With equal shares that rank is the slowest, since it also samples; the wait for one that got
more of a step's experts is left out. A layer split runs one card's kernels one after another, so the gain over one card
is that over a layer split.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig

from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.config import MTP, NO_SPECULATION, LoadOptions
from spanwise.engine.batch import PAGE_SIZE, Output
from spanwise.hardware.roofline import KERNEL_SECONDS
from spanwise.patches import quiet_libraries
from spanwise.planning.blocks import find_blocks
from spanwise.planning.experts import routed_experts
from spanwise.planning.speed import ACCEPTANCE_RATE
from spanwise.planning.work import experts_share
from spanwise.runtime.loader import Loader
from spanwise.utils.scoped import patched
from spanwise.worker import batching, worker
from spanwise.worker.host_cache import CacheBytes
from support.engines import TinyEngine, as_inputs
from support.hollow import hollow_simulation, write_hollow_weights
from support.mtp import stored_tensors
from support.shards import InShards
from support.speculation import fixed_depth

ANSWER = 2048  # tokens of context beside the prompt
COUNTED_PREFILL = 2048  # tokens
WARM_UP = 3  # steps, in which the graphs for drafts are captured and proved
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}


def skeleton_of(folder):
    return Loader.read(str(folder), LoadOptions()).skeleton("bfloat16")


def text_blocks(model):
    return find_blocks(model.get_decoder())


def write_two_periods(source, folder, with_head):
    """Returns how many periods the model has."""
    config = AutoConfig.from_pretrained(source)
    text, blocks = config.get_text_config(), text_blocks(skeleton_of(source))
    types = getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [
        (kind, [each.shape for each in block.module.parameters()]) for kind, block in zip(types, blocks, strict=True)
    ]
    period = next(size for size in range(1, len(kinds) + 1) if kinds[:size] * (len(kinds) // size) == kinds)
    if period == len(kinds):
        raise SystemExit("this model's layers don't repeat, so no part of it can stand for the rest")
    text.update({"num_hidden_layers": 2 * period} | ({"layer_types": types[: 2 * period]} if types[0] else {}))
    config.save_pretrained(folder)
    model = skeleton_of(folder)
    with torch.device("meta"):
        head = stored_tensors(MtpHead(model)) if with_head else {}
    write_hollow_weights(model.state_dict() | head, folder)
    return len(blocks) // period


class Counts:
    """Kernels, bytes and seconds by op, as they would be with all the model's layers."""

    def __init__(self, rig, periods):
        self._rig, self._periods, self._marks = rig, periods, []

    def mark(self, *_):
        """Before the second period and after it. It takes its turn on the GPU, so a graph repeats it."""
        self._rig.submit(0, lambda: self._marks.append(self._now()))

    def of(self, run):
        """Those of the second period, and those of the whole model."""
        torch.cuda.synchronize()
        self._marks.clear()
        self._rig.start_roofline()
        run()
        torch.cuda.synchronize()
        self._rig.counts_work, blocks = False, Counter()
        for before, after in zip(self._marks[::2], self._marks[1::2], strict=True):
            blocks += after - before
        return blocks, self._now() + Counter({key: count * (self._periods - 2) for key, count in blocks.items()})

    def _now(self):
        rig = self._rig
        seconds = rig.seconds[0] + Counter({op: count * KERNEL_SECONDS for op, count in rig.kernels[0].items()})
        kinds = {"kernels": rig.kernels[0], "bytes": rig.bytes_moved[0], "seconds": seconds}
        return Counter({(kind, op): count for kind, by_op in kinds.items() for op, count in by_op.items()})


def must_read(engine, periods, rows, length):
    """The bytes, for a decode step whose tokens choose their experts at random."""

    def stored(module):
        return sum(weight.nbytes for weight in module.parameters())

    model, cache = engine.model, CacheBytes.of(engine.batching.runner)
    keys = sum(size * min(window or length, length) // PAGE_SIZE for window, size in cache.page.items())
    two_periods = rows * (keys + cache.state)
    for block in text_blocks(model):
        two_periods += stored(block.module)
        for experts in map(model.get_decoder().get_submodule, routed_experts(block)):
            two_periods -= stored(experts) * (1 - experts_share(block.module, experts, model.config)) ** rows
    return periods * two_periods / 2 + stored(model.get_output_embeddings())


class Run:
    """An engine on a simulated card, and the counts of its steps."""

    def __init__(self, rig, folder, periods, options, speculate, ranks=1):
        self._counts, self._options, start = Counts(rig, periods), options, batching.start_batching

        def start_marked(model, *args):
            blocks = [block.module for block in text_blocks(model)]
            blocks[len(blocks) // 2].register_forward_pre_hook(self._counts.mark)
            blocks[-1].register_forward_hook(self._counts.mark)
            return start(model, *args)

        quantize = None if options.quantize == "none" else options.quantize
        settings = {"quantize": quantize, "kv_cache": options.kv_cache, "speculate": speculate, "images": 0}
        load = partial(InShards, ranks=ranks) if ranks > 1 else TinyEngine.load
        with patched(worker, start_batching=start_marked):
            self.engine = load(str(folder), contexts=max(options.rows), context=options.prompt + ANSWER, **settings)
        if not self.engine.batching or (speculate == MTP and not self.engine.worker.speculator):
            raise SystemExit(self.engine.notes[0])
        if (context := self.engine.worker.limits.context) <= options.prompt:
            raise SystemExit("\n".join([f"the engine batches only {context:,} tokens", *map(str, self.engine.notes)]))
        self._prompt = as_inputs(torch.randint(4, 1000, (options.prompt,)).tolist())

    def prefill(self):
        """The tokens a second at the end of the prompt, which the later sequences find in the prefix cache.

        Hollow keys are zeros whether or not they are computed, so the chunks before those that count are left out.
        """
        engine, length = self.engine, self._options.prompt
        sequence = engine.add(self._prompt, 1, **SAMPLING)
        with patched(engine.worker, execute=lambda batch: lambda: [Output(row.id) for row in batch.rows]):
            while length - sequence.scheduled > COUNTED_PREFILL:
                engine.step()
        tokens = length - sequence.scheduled
        title = f"prefill of {tokens:,}" + f", up to {length:,}" * (tokens < length)
        return tokens / self._seconds(title, engine.finish)

    def decode(self, rows, depth=0):
        """The seconds of a step, with the drafting of `depth` tokens for each row. None if it can't have as many."""
        engine, executed, execute = self.engine, [], self.engine.worker.execute

        def noting(batch):
            executed[:] = [row.drafts for row in batch.rows]
            return execute(batch)

        sequences = [engine.add(self._prompt, ANSWER // 2, **SAMPLING) for _ in range(rows)]
        with fixed_depth(depth), patched(engine.worker, execute=noting):
            while any(len(each.tokens) < self._options.prompt + 2 for each in sequences):
                engine.step()
            for _ in range(WARM_UP if depth else 0):
                engine.step()
            title = f"decode of {rows}" + f" at depth {depth}" * bool(depth)
            seconds = self._seconds(title, engine.step) if not depth or executed == [depth] * rows else None
            for sequence in sequences:
                sequence.stop()
            engine.finish()
        return seconds

    def _seconds(self, title, work):
        layers = len(text_blocks(self.engine.model)) // 2
        return print_step(layers, self._options.ops, title, *self._counts.of(work))


def measure(folder, periods, card, options):
    """Without speculation. Returns a decode step's seconds, by its rows."""
    with hollow_simulation(card) as rig:
        run, steps = Run(rig, folder, periods, options, NO_SPECULATION), {}
        rate, chunk = run.prefill(), run.engine.worker.limits.prefill_tokens
        print(f"    => {rate:,.0f} tokens a second, in chunks of up to {chunk:,}")
        for rows in options.rows:
            steps[rows] = seconds = run.decode(rows)
            read = must_read(run.engine, periods, rows, options.prompt)
            share = read / seconds / (1e9 * rig.cards[0].peaks.bandwidth)
            print(f"    => {rows / seconds:,.1f} tokens a second, {share:.1%} of the bandwidth", flush=True)
        for note in run.engine.notes:
            print(note)
    return steps


def measure_in_shards(folder, periods, card, options, plain_steps):
    ranks = options.tensor_parallel
    with hollow_simulation(f"{ranks}x{card}") as rig:
        run = Run(rig, folder, periods, options, NO_SPECULATION, ranks)
        with run.engine as engine:
            if any(max(abs(share * ranks - 1) for share in each.shares.values()) > 0.01 for each in engine.plan.ranks):
                raise SystemExit(f"{ranks} ranks don't get equal shares, so rank 0 can't stand for them all")
            print(f"    => {run.prefill():,.0f} tokens a second")
            for rows, plain in plain_steps.items():
                seconds = run.decode(rows)
                print(f"    => {rows / seconds:,.1f} tokens a second, {plain / seconds:.2f} times the layer split")
            for note in engine.notes:
                print(note)


def measure_with_head(folder, periods, card, options, plain_steps):
    with hollow_simulation(card) as rig:
        run = Run(rig, folder, periods, options, MTP)
        print(f"    => {run.prefill():,.0f} tokens a second")
        for (rows, plain), depth in itertools.product(plain_steps.items(), options.mtp):
            if (seconds := run.decode(rows, depth)) is None:
                print(f"  decode of {rows} can't have drafts of depth {depth}")
                continue
            tokens = sum(options.acceptance**ahead for ahead in range(1 + depth))
            print(
                f"    => {tokens:.2f} tokens a step at an acceptance rate of {options.acceptance:.0%}: "
                f"{rows * tokens / seconds:,.1f} a second, {tokens * plain / seconds:.2f} times the plain speed",
                flush=True,
            )
        for note in run.engine.notes:
            print(note)


def print_step(layers, listed, title, period, whole):
    """`period` has the counts of that many `layers`. Returns the whole step's seconds."""

    def total(counts, kind):
        return sum(count for (own, _), count in counts.items() if own == kind)

    print(
        f"  {title}: {1e3 * total(whole, 'seconds'):,.2f} ms, {total(whole, 'bytes') / 1e9:,.2f} GB, "
        f"{total(whole, 'kernels'):,.0f} kernels, {total(period, 'kernels') / layers:,.1f} a layer"
    )
    for op in [op for (kind, op), _ in whole.most_common() if kind == "seconds"][:listed]:
        kernels, moved, seconds = (whole[kind, op] for kind in ("kernels", "bytes", "seconds"))
        print(f"    {op:<32}{1e3 * seconds:>10,.2f} ms{moved / 1e9:>10,.2f} GB{kernels:>10,.0f} kernels")
    return total(whole, "seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a folder with a config.json")
    parser.add_argument("--cards", nargs="+", default=["RTX3090", "P40", "T4"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 5, 16, 64])
    parser.add_argument("--quantize", choices=["4bit", "8bit", "none"], default="4bit")
    parser.add_argument("--ops", type=int, default=8, help="how many of the costliest to list")
    parser.add_argument("--prompt", type=int, default=2048, help="its tokens")
    parser.add_argument("--kv-cache", choices=["8bit"])
    parser.add_argument("--mtp", nargs="+", type=int, default=[], metavar="DEPTH")
    parser.add_argument("--acceptance", type=float, default=ACCEPTANCE_RATE)
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"Simulated, by the roofline, with {1e6 * KERNEL_SECONDS:g} µs for each kernel. No GPU was used.")
    with tempfile.TemporaryDirectory() as folder, quiet_libraries.held():
        periods = write_two_periods(options.config, Path(folder), bool(options.mtp))
        for card in options.cards:
            print(card)
            plain_steps = measure(Path(folder), periods, card, options)
            if options.tensor_parallel > 1:
                print(f"{card}, rank 0 of {options.tensor_parallel}")
                measure_in_shards(Path(folder), periods, card, options, plain_steps)
            if options.mtp:
                print(f"{card}, with the MTP head")
                measure_with_head(Path(folder), periods, card, options, plain_steps)


if __name__ == "__main__":
    main()
