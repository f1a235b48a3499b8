"""Makes every automatic choice, each with its reason, from descriptions of a model and a machine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.weights import match_weights
from spanwise.findings import Finding, by_severity, raise_errors
from spanwise.machine.gpus import Gpu
from spanwise.options import DEFAULT_CONTEXT
from spanwise.planning.checks import check_checkpoint, check_layout
from spanwise.planning.choice import candidates, check_kernels
from spanwise.planning.demand import Demand
from spanwise.planning.layout import Layout, Site
from spanwise.planning.plan import Plan
from spanwise.planning.precision import choose_attention, choose_dtype
from spanwise.planning.quantization import Quantization
from spanwise.planning.reasons import placement_reasons, size_reasons
from spanwise.planning.remedies import remedies, too_large
from spanwise.planning.samples import Samples
from spanwise.planning.stages import seams_for
from spanwise.planning.user_map import mend_map, parse_map

_NO_LIMIT = 131_072  # as far as the search goes for a model that states no limit


class Planner:
    def __init__(self, checkpoint: Checkpoint, machine: Sequence[Gpu]) -> None:
        self._checkpoint, self._machine, self._options = checkpoint, machine, checkpoint.options
        options, limit = self._options, checkpoint.context_limit
        self._context = options.context or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
        self._images = (1 if options.images is None else options.images) if checkpoint.takes_images else 0
        self._samples = Samples(checkpoint, options.batch, self._images)
        self._skeleton = cache(
            lambda dtype: checkpoint.skeleton(dtype, "eager" if options.attention == "eager" else None)
        )
        self._demands: dict[tuple[str, str | None], Demand] = {}
        self._model = self._skeleton(self._dtype(()))
        self._matches = match_weights(checkpoint, self._model)
        self._findings = list(check_checkpoint(checkpoint, self._model, self._matches))

    def plan(self) -> tuple[Plan, Demand]:
        site, layout = self._choose() if self._options.device_map is None else self._follow_map()
        longest = self._stretch(site, layout)
        if longest and longest > self._context and not self._keeps_split(site) and site.gpus:
            layout = site.measure(site.lay_out(longest).device_map, self._context)  # a split that holds for both
        if site.gpus or self._options.device_map is None:
            self._findings += check_kernels(self._machine, site.gpus, self._options)
        self._findings += check_layout(self._checkpoint, site, layout)
        dtype = choose_dtype(self._checkpoint, site.gpus)
        attention = choose_attention(self._options.attention, dtype.value, site.gpus)
        self._findings += (*dtype.findings, *attention.findings)
        reasons = dict(placement_reasons(site, layout, self._context), dtype=dtype.reason, attention=attention.reason)
        reasons.update(size_reasons(site, self._context, longest))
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
            reasons=reasons,
            findings=by_severity(self._findings),
        )
        return plan, site.demand

    def demand(self) -> Demand:
        """On all the GPUs, for a rank that has been given its plan."""
        return self._demand(self._machine, self._options.quantize)

    def _dtype(self, gpus: Sequence[Gpu]) -> str:
        return choose_dtype(self._checkpoint, gpus).value

    def _demand(self, gpus: Sequence[Gpu], quantize: str | None) -> Demand:
        quantization = Quantization.of(self._checkpoint, quantize)
        if quantization and quantization.is_expanded(gpus):
            quantization = None
        key = self._dtype(gpus), quantization.title if quantization else None
        if key not in self._demands:
            model = self._skeleton(key[0])
            self._demands[key] = Demand(self._checkpoint, model, quantization, self._matches, self._samples)
        return self._demands[key]

    def _site(self, gpus: Sequence[Gpu], quantize: str | None) -> Site:
        demand, stages = self._demand(gpus, quantize), gpus[-1].stage + 1 if gpus else 1
        if stages > 1 and demand.seams is None:
            raise_errors(self._findings)  # damaged files would be taken for a model that can't be traced
            demand.seams = seams_for(self._checkpoint, demand, stages, self._context)
        return Site(demand, gpus, self._options)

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
        device_map, mends = mend_map(given, self._model, self._demand((), None).blocks)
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
        return site.longest_context(self._context, limit, layout.device_map if self._keeps_split(site) else None)

    def _keeps_split(self, site: Site) -> bool:
        """The user's, or a pipeline's, isn't changed for the sake of a longer context."""
        return self._options.device_map is not None or site.demand.seams is not None
