"""Makes every automatic choice, each with its reason, from descriptions of a model and a machine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import psutil

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.tokens import check_tokens
from spanwise.checkpoint.weights import check_weights, match_weights
from spanwise.findings import Finding, SpanwiseError, by_severity
from spanwise.machine.gpus import Gpu
from spanwise.planning.choice import candidates, check_kernels
from spanwise.planning.demand import Demand, undecided_experts
from spanwise.planning.layout import Layout, Site
from spanwise.planning.plan import Plan
from spanwise.planning.precision import choose_attention, choose_dtype
from spanwise.planning.quantization import Quantization
from spanwise.planning.remedies import remedies, too_large
from spanwise.planning.samples import Samples
from spanwise.planning.user_map import mend_map, parse_map
from spanwise.units import counted, format_size
from spanwise.versions import installed

DEFAULT_CONTEXT = 4096
_NO_LIMIT = 131_072  # as far as the search goes for a model that states no limit


class Planner:
    def __init__(self, checkpoint: Checkpoint, machine: Sequence[Gpu]) -> None:
        self._checkpoint, self._machine, self._options = checkpoint, machine, checkpoint.options
        options, limit = self._options, checkpoint.context_limit
        self._context = options.context or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
        self._images = (1 if options.images is None else options.images) if checkpoint.takes_images else 0
        self._samples = Samples(checkpoint, options.batch, self._images)
        self._findings: list[Finding] = []
        self._reasons: dict[str, str] = {}
        self._skeleton = cache(
            lambda dtype: checkpoint.skeleton(dtype, "eager" if options.attention == "eager" else None)
        )
        self._demands: dict[tuple[str, str | None], Demand] = {}
        self._model = self._skeleton(self._dtype(()))
        self._matches = match_weights(checkpoint, self._model)
        self._findings += self._check_checkpoint()

    def plan(self) -> tuple[Plan, Demand]:
        site, layout = self._choose() if self._options.device_map is None else self._follow_map()
        longest = self._stretch(site, layout)
        if longest and longest > self._context and self._options.device_map is None and site.gpus:
            layout = site.measure(site.lay_out(longest).device_map, self._context)  # a split that holds for both
        self._findings += self._check_layout(site, layout)
        dtype = choose_dtype(self._checkpoint, site.gpus)
        attention = choose_attention(self._options.attention, dtype.value, site.gpus)
        self._findings += (*dtype.findings, *attention.findings)
        self._explain(site, layout, longest, {"dtype": dtype.reason, "attention": attention.reason})
        quantization = site.demand.quantization
        plan = Plan(
            model=self._checkpoint.name,
            fits=not any(f.cause == "out-of-memory" and f.severity == "error" for f in self._findings),
            dtype=dtype.value,
            attention=attention.value,
            quantization=quantization.title if quantization else None,
            context=self._context,
            batch=self._options.batch,
            images=self._images,
            device_map=layout.device_map,
            gpus=layout.shares,
            cpu_weights=layout.cpu_weights,
            longest_context=longest,
            reasons=self._reasons,
            findings=by_severity(self._findings),
        )
        return plan, site.demand

    def _dtype(self, gpus: Sequence[Gpu]) -> str:
        return choose_dtype(self._checkpoint, gpus).value

    def _site(self, gpus: Sequence[Gpu], quantize: str | None) -> Site:
        quantization = Quantization.of(self._checkpoint, quantize)
        if quantization and quantization.is_expanded(gpus):
            quantization = None
        key = self._dtype(gpus), quantization.title if quantization else None
        if key not in self._demands:
            model = self._skeleton(key[0])
            self._demands[key] = Demand(self._checkpoint, model, quantization, self._matches, self._samples)
        return Site(self._demands[key], gpus, self._options)

    def _on_cpu(self) -> tuple[Site, Layout]:
        site = self._site((), self._options.quantize)
        return site, Layout({"": "cpu"}, (), site.demand.weights.total)

    def _choose(self) -> tuple[Site, Layout]:
        options = self._options
        choices = list(candidates(self._machine, options))
        if not choices:
            why = "no GPU can be used" if self._machine else "no GPU found"
            faster = "on most CPUs --dtype float32 is faster" if self._dtype(()) != "float32" else ""
            self._findings.append(Finding("gpu-missing", f"{why}: running on the CPU.", faster, "note"))
            return self._on_cpu()
        for gpus in choices:
            site, last = self._site(gpus, options.quantize), gpus is choices[-1]
            if last or sum(gpu.free for gpu in gpus) > site.demand.weights.total:
                layout = site.lay_out(self._context, offload=options.offload and last)
                if layout.fits:
                    return site, layout
        spare = [gpu for gpu in self._machine if gpu not in site.gpus and gpu.has_kernels]
        ways = remedies(site, self._context, spare, lambda quantize: self._site(site.gpus, quantize).demand)
        self._findings.append(too_large(layout, self._context, list(ways)))
        return site, layout

    def _follow_map(self) -> tuple[Site, Layout]:
        given, notes = parse_map(self._options.device_map)
        device_map, mends = mend_map(given, self._model, self._site((), None).demand.blocks)
        self._findings += notes + mends
        indices = [place for place in dict.fromkeys(device_map.values()) if isinstance(place, int)]
        if not indices:
            return self._on_cpu()
        self._options = replace(self._options, gpus=indices)
        site = self._site(next(candidates(self._machine, self._options)), self._options.quantize)
        layout = site.measure(device_map, self._context)
        if not layout.fits:
            ways = ["no device map, so that Spanwise chooses the split"] * site.lay_out(self._context).fits
            self._findings.append(too_large(layout, self._context, ways))
        return site, layout

    def _stretch(self, site: Site, layout: Layout) -> int | None:
        """With no context asked for, the longest that the chosen GPUs hold."""
        if self._options.context or not layout.fits:
            return None
        limit = self._checkpoint.context_limit or _NO_LIMIT
        if not site.gpus:
            return limit
        if layout.cpu_weights or limit <= self._context:
            return self._context
        return site.longest_context(self._context, limit, layout.device_map if self._options.device_map else None)

    def _check_checkpoint(self) -> Iterator[Finding]:
        checkpoint, options = self._checkpoint, self._options
        quantization = Quantization.of(checkpoint, None)
        packed = bool(quantization and quantization.stored)
        yield from check_weights(checkpoint, self._model, self._matches, packed)
        try:
            yield from check_tokens(checkpoint, self._model)
        except SpanwiseError as error:
            yield from error.findings
        else:
            tiling = getattr(checkpoint.processor, "image_processor", checkpoint.family)
            if options.max_tiles and not {"max_patches", "most_tiles"} & set(dir(tiling)):
                yield Finding("image", "--max-tiles is ignored: this model has no such setting.", severity="warning")
        if quantization and options.quantize:
            message = f"--quantize {options.quantize} is ignored: the model is in {quantization.title} already."
            yield Finding("quantization", message, severity="warning")
        if "gguf_file" in checkpoint.model_arguments:
            message = "transformers expands a GGUF file to full size, and it is planned so."
            yield Finding("quantization", message, "llama.cpp keeps it quantized", "warning")
        if checkpoint.adapter:
            yield from checkpoint.adapter_headers.findings
            if not checkpoint.adapter_headers.files:
                yield Finding("model-missing", f"there is no adapter_model.safetensors in {checkpoint.adapter.name}.")
            if installed("peft") is None:
                yield Finding("package-missing", "an adapter needs peft, not installed here.", "pip install peft")
        if self._context > (limit := checkpoint.context_limit or self._context):
            message = f"the context of {self._context:,} tokens is beyond the {limit:,} that the model was made for."
            yield Finding("context-overflow", message, f"--context {limit}", "warning")

    def _check_layout(self, site: Site, layout: Layout) -> Iterator[Finding]:
        if site.gpus or self._options.device_map is None:
            yield from check_kernels(self._machine, site.gpus, self._options)
        if quantization := Quantization.of(self._checkpoint, self._options.quantize):
            yield from quantization.check(site.gpus)
            if quantization.stored and site.gpus and layout.cpu_weights:
                message = f"blocks that are stored in {quantization.title} can't be offloaded to the CPU."
                yield Finding("quantization", message, "use more GPUs, or the original weights")
        for caveat in layout.caveats:
            yield Finding("estimate", f"memory beyond the weights is an estimate: {caveat}.", severity="note")
        host = psutil.virtual_memory().total
        size = format_size(layout.cpu_weights)
        beyond = f" That is more than this machine's {format_size(host)} of memory." * (layout.cpu_weights > host)
        if layout.cpu_weights and site.gpus:
            yield Finding(
                "offload", f"{size} of the weights run on the CPU, much more slowly.{beyond}", severity="warning"
            )
        elif beyond:
            fix = "use GPUs; to plan for some, add --simulate 2xRTX4090"
            yield Finding("out-of-memory", f"the weights take {size}.{beyond}", fix)

    def _explain(self, site: Site, layout: Layout, longest: int | None, precision: dict[str, str]) -> None:
        options, reasons, context = self._options, self._reasons, counted(self._context, "token")
        if options.device_map is not None:
            reasons["gpus"] = "as the device map has them"
        elif site.gpus:
            fewest = f"the fewest that hold {context}" if layout.fits and not layout.cpu_weights else "all there are"
            reasons["gpus"] = fewest if options.gpus is None else "as asked"
            reasons["split"] = "whole blocks in order, with the fullest GPU as empty as it can be"
        if len(site.gpus) > 1:
            direct = "each is tested at loading, and used if it passes"
            reasons["links"] = direct if options.links == "direct" else "through the host, which no bad link can affect"
        reasons |= precision
        if site.demand.quantization:
            kept = site.demand.weights.total - sum(
                site.demand.weights.by_name.get(f"{name}.weight", 0) for name in site.demand.quantized
            )
            rest = f"the language model's linear layers; the other {format_size(kept)} stay full-size"
            reasons["quantization"] = "as saved" if site.demand.quantization.stored else rest
        if undecided_experts(site.demand.model) and "experts_implementation" not in options.from_pretrained:
            reasons["experts"] = "grouped_mm, since the other kernel copies an expert for each token"
        chosen = "the default" if self._context == DEFAULT_CONTEXT else "the model's limit"
        reasons["context"] = "as asked" if options.context else chosen
        if longest and longest > self._context and site.gpus:
            reasons["context"] += f"; up to {longest:,} fit on these GPUs"
