"""Estimates speeds: the roofline of each part's work on the device that has it. Real runs are slower."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu
from spanwise.hardware.roofline import KERNEL_SECONDS
from spanwise.planning.blocks import find_blocks, place_of
from spanwise.planning.experts import routed_experts
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.plan import Place, Speed, Streaming
from spanwise.planning.work import Kernels, Matrix, Mixer, Step, Work, experts_share, matrices_of, queries_per_key

_PROMPT_TO_ANSWER = 8  # in tokens, of the request by which layouts are compared
ACCEPTANCE_RATE = 0.75  # of each draft token, as users report it for MTP heads
_DEPTHS = 1, 2, 3, 4  # draft tokens in a step. More never pay at that rate
_STREAMED_TOKENS = range(65, 2**15)  # in a forward pass. Fewer may be a decode step, which a graph holds


@dataclass(frozen=True)
class Part:
    """Something that is on one device: a block, a block's routed experts, or the head."""

    matrices: tuple[Matrix, ...]
    mixer: Mixer | None = None
    is_head: bool = False  # it takes only each sequence's last token, and its draft tokens
    streamed_to: Gpu | None = None  # for offloaded experts: the GPU that takes them, if a step is long enough

    def work(self, step: Step, kernels: Kernels) -> Iterator[Work]:
        tokens = step.sequences * (1 + step.drafts if self.is_head else step.tokens)
        for matrix, count in Counter(self.matrices).items():
            yield from [*matrix.work(tokens, kernels)] * count
        yield from self.mixer.work(step, kernels) if self.mixer else ()


class _Weights(NamedTuple):
    head_name: str
    head: Part
    blocks: list[dict[str, Part]]  # for each, by name: the block without its routed experts, and then those


_known: WeakKeyDictionary[MemoryNeeds, _Weights] = WeakKeyDictionary()


class SpeedModel:
    """A model's work on the given GPUs, for text of up to `context` tokens. A block that text doesn't run has none."""

    def __init__(
        self, needs: MemoryNeeds, gpus: Sequence[Gpu], context: int, streaming: Streaming | None = None
    ) -> None:
        if needs not in _known:
            _known[needs] = _weights_of(needs)
        self._head_name, self._head, weights = _known[needs]
        self._gpus: dict[Place, Gpu] = {gpu.index: gpu for gpu in gpus}
        self._context = context
        capability = max((gpu.capability for gpu in gpus), default=AMPERE)
        chunk = needs.profiler.footprint(context, capability).chunk
        self._chunk = (streaming and streaming.chunk) or chunk or context * needs.options.batch
        self._streamable, self._streaming = needs.streamable, streaming
        options, dtype = needs.options, str(needs.model.dtype).removeprefix("torch.")
        self._kernels = Kernels(None, dtype, not options.enforce_eager, paged=bool(chunk))
        caches = needs.block_caches(context, capability)
        itemsize, config = 1 if options.kv_cache else self._kernels.itemsize, needs.model.config.get_text_config()
        self._blocks: list[dict[str, Part]] = []
        for block, parts, cache in zip(needs.blocks, weights, caches, strict=True):
            if cache is None:
                self._blocks.append({})
                continue
            flops = 2 * queries_per_key(block.module, config) * cache.per_token // itemsize
            mixer = Mixer(cache.per_token, flops, cache.window, cache.state)
            self._blocks.append(parts | {block.name: replace(parts[block.name], mixer=mixer)})
        self._mtp_head = needs.head and self._mtp_part(needs.head, config)

    def speed(self, device_map: Mapping[str, Place]) -> Speed:
        """For one request: the prefill of the whole context, and decoding at its end."""
        decode = self.seconds(device_map, Step(1, 1, self._context - 1))
        plain = Speed(round(self._context / self.prefill_seconds(device_map, self._context), 1), round(1 / decode, 2))
        if not self._mtp_head:
            return plain
        best = max(1 / decode, *(self._speculative_rate(device_map, self._mtp_head, depth) for depth in _DEPTHS))
        return replace(plain, speculative_decode=round(best, 2), acceptance_rate=ACCEPTANCE_RATE)

    def prefill_seconds(self, device_map: Mapping[str, Place], length: int, sequences: int = 1) -> float:
        """A pipeline's stages work on consecutive chunks at once, so the slowest sets the pace."""
        step = self._middle_chunk(length, sequences)
        steps = sequences * length / (step.sequences * step.tokens)
        stages = self._by_stage(device_map, step)
        return sum(stages) + (steps - 1) * max(stages)

    def seconds(self, device_map: Mapping[str, Place], step: Step) -> float:
        """With a fixed time for each kernel, which layouts aren't compared by, since it is the same on all GPUs."""
        return sum(self._by_stage(device_map, step)) + self.kernels(device_map) * KERNEL_SECONDS

    def kernels(self, device_map: Mapping[str, Place]) -> int:
        """About how many the GPUs run in a decode step."""
        matrices = sum(len(part.matrices) for place, part in self._placed(device_map) if place != "cpu")
        return matrices * self._kernels.small_ops.kernels

    def work(self, device_map: Mapping[str, Place], step: Step) -> Iterator[tuple[Place, Work]]:
        for place, part in self._placed(device_map):
            yield from ((place, each) for each in part.work(step, self._kernels_on(self._gpus.get(place))))

    def cost(self, device_map: Mapping[str, Place]) -> float:
        """Seconds for a token of a typical answer with its share of the prompt. In a pipeline, the slowest stage's."""
        token, chunk = self._typical_steps
        stages = zip(self._by_stage(device_map, token), self._by_stage(device_map, chunk), strict=True)
        return max(decode + prefill * _PROMPT_TO_ANSWER / chunk.tokens for decode, prefill in stages)

    def throughput(self, device_map: Mapping[str, Place], sequences: int) -> float:
        """Tokens a second for this many answers at once, half-way through the context. Stages share them out."""
        depth = min(len({gpu.stage for gpu in self._gpus.values()}), sequences)
        step = Step(-(-sequences // depth), 1, self._context // 2)
        stages = self._by_stage(device_map, step)
        launches = self.kernels(device_map) * KERNEL_SECONDS
        return sequences / (max(sum(stages), depth * max(stages)) + launches)

    def costs_on(self, gpu: Gpu) -> tuple[float, list[float]]:
        """What the head, and each block, would add to `cost` on this GPU."""
        blocks = [sum(self._cost_of(part, gpu) for part in parts.values()) for parts in self._blocks]
        return self._cost_of(self._head, gpu), blocks

    def least_to_stream(self, gpu: Gpu) -> int | None:
        """The fewest tokens for which offloaded experts are faster on this GPU, with their copy, if they ever are."""
        experts = {part for parts in self._blocks for name, part in parts.items() if name in self._streamable}

        def pays(tokens: int) -> bool:
            step = Step(1, tokens, 0)
            return all(self._streamed(step, part, gpu) < self._seconds(step, part, None) for part in experts)

        return next(iter(_STREAMED_TOKENS[bisect_left(_STREAMED_TOKENS, True, key=pays) :]), None)

    def _speculative_rate(self, device_map: Mapping[str, Place], mtp_head: Part, depth: int) -> float:
        """Tokens a second, if a step verifies `depth` draft tokens and then adds to the head's KV layer."""
        main, step = next(iter(self._gpus.values())), Step(1, 1 + depth, self._context - 1 - depth, depth)
        token = Step(1, 1, self._context - 1)
        launches = len(mtp_head.matrices) * self._kernels.small_ops.kernels * KERNEL_SECONDS
        draft = self._seconds(token, mtp_head, main) + self._head_seconds(token) + launches
        seconds = self.seconds(device_map, step) + self._seconds(step, mtp_head, main) + launches + depth * draft
        return sum(ACCEPTANCE_RATE**ahead for ahead in range(1 + depth)) / seconds

    def _head_seconds(self, step: Step) -> float:
        return self._seconds(step, self._head, next(iter(self._gpus.values())))

    def _mtp_part(self, head: Any, config: Any) -> Part:
        """Its attention is like that of the model's last layer with keys."""
        matrices = matrices_of(head, "", {})
        for block in find_blocks(head):
            for name in routed_experts(block):
                experts = head.get_submodule(name)
                matrices |= matrices_of(experts, name, {}, experts_share(block.module, experts, config))
        mixers = (part.mixer for parts in reversed(self._blocks) for part in parts.values() if part.mixer)
        return Part(tuple(matrices.values()), next((mixer for mixer in mixers if mixer.per_token), None))

    @property
    def _typical_steps(self) -> tuple[Step, Step]:
        return Step(1, 1, self._context // 2), self._middle_chunk(self._context)

    def _cost_of(self, part: Part, gpu: Gpu | None) -> float:
        token, chunk = self._typical_steps
        return self._seconds(token, part, gpu) + self._seconds(chunk, part, gpu) * _PROMPT_TO_ANSWER / chunk.tokens

    def _middle_chunk(self, length: int, sequences: int = 1) -> Step:
        tokens = min(self._chunk, length)
        return Step(min(sequences, self._chunk // tokens), tokens, (length - tokens) // 2)

    def _seconds(self, step: Step, part: Part, gpu: Gpu | None) -> float:
        target, tokens = part.streamed_to, step.sequences * step.tokens
        if target and self._streaming and tokens >= self._streaming.least_tokens[target.index]:
            return self._streamed(step, part, target)
        return _roofline(part, step, self._kernels_on(gpu))

    def _streamed(self, step: Step, experts: Part, gpu: Gpu) -> float:
        copy = sum(matrix.size for matrix in experts.matrices) / (1e9 * gpu.upload_speed)
        return copy + _roofline(experts, step, self._kernels_on(gpu))

    def _by_stage(self, device_map: Mapping[str, Place], step: Step) -> list[float]:
        stages: dict[int, float] = defaultdict(float)
        for place, part in self._placed(device_map):
            gpu = self._gpus.get(place)
            stages[gpu.stage if gpu else 0] += self._seconds(step, part, gpu)
        return list(stages.values())

    def _placed(self, device_map: Mapping[str, Place]) -> Iterator[tuple[Place, Part]]:
        for parts in ({self._head_name: self._head}, *self._blocks):
            given = (place_of(name, device_map) for name in parts)
            places = [next(iter(self._gpus), "cpu") if place is None else place for place in given]
            streams = self._streaming and places and places[0] in self._streaming.least_tokens
            for place, (name, part) in zip(places, parts.items(), strict=True):
                is_streamed = streams and place == "cpu" and name in self._streamable
                yield place, replace(part, streamed_to=self._gpus[places[0]]) if is_streamed else part

    def _kernels_on(self, gpu: Gpu | None) -> Kernels:
        if gpu is None or gpu.is_cpu:
            return self._kernels
        return self._kernels._replace(capability=gpu.capability, peaks=gpu.peaks)


@lru_cache(1024)  # most blocks are alike
def _roofline(part: Part, step: Step, kernels: Kernels) -> float:
    return sum(map(kernels.seconds, part.work(step, kernels)))


def _weights_of(needs: MemoryNeeds) -> _Weights:
    model, sizes, blocks = needs.model, needs.weights.by_name, []
    for block, experts in zip(needs.blocks, needs.experts, strict=True):
        own, parts = matrices_of(block.module, block.name, sizes), {}
        for name in experts:
            module = model.get_submodule(name)
            routed = matrices_of(
                module, name, sizes, experts_share(block.module, module, model.config.get_text_config())
            )
            own = {key: matrix for key, matrix in own.items() if key not in routed}
            parts[name] = Part(tuple(routed.values()))
        blocks.append({block.name: Part(tuple(own.values())), **parts})
    heads = [module.get_output_embeddings() for module in model.modules() if hasattr(module, "generate")]
    name, head = next(((name, module) for name, module in model.named_modules() if module in heads), ("", None))
    return _Weights(name, Part(tuple(matrices_of(head, name, sizes).values()) if head else (), is_head=True), blocks)
