"""Plans replicas: deals a machine's GPUs among them, so that each one fits and all have one dtype."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError, by_severity, raise_errors, refusal
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import available, check_kernels, pools, roomiest
from spanwise.planning.host import check_host
from spanwise.planning.plan import Plan, Remedy, Replica
from spanwise.planning.selection import USEFUL_CONTEXTS
from spanwise.planning.shortfall import is_shortfall, listed
from spanwise.utils.units import counted

# Plans one replica: from its options, the GPUs that it may use, and whether to search for remedies.
PlanOne = Callable[[LoadOptions, list[Gpu], bool], Plan]
Deal = tuple[tuple[Gpu, ...], ...]  # the GPUs of each replica

_BEAM = 500  # partial deals that the search keeps. It is exhaustive for two replicas on ten cards


def plan_replicas(
    machine: Sequence[Gpu], options: LoadOptions, stages: int, plan_one: PlanOne, with_remedies: bool = True
) -> Plan:
    """One plan with the GPUs of all the replicas, which is for showing. Its `replicas` say how each is loaded."""
    return _Dealer(machine, options, stages, plan_one).plan(with_remedies)


def evenest_deal(gpus: Sequence[Gpu], count: int, least: int, options: LoadOptions) -> Deal:
    """Divide the GPUs into `count` groups of at least `least`, so that the poorest group has the most memory."""
    room = [available(gpu, options) for gpu in gpus]

    def sizes(groups: Sequence[Sequence[int]]) -> tuple[tuple[int, int], ...]:
        return tuple(sorted((sum(room[at] for at in group), len(group)) for group in groups))

    deals: list[tuple[tuple[int, ...], ...]] = [((),) * count]  # of positions in `gpus`
    for dealt, card in enumerate(sorted(range(len(gpus)), key=lambda at: -room[at]), 1):
        grown = ((*deal[:to], (*deal[to], card), *deal[to + 1 :]) for deal in deals for to in range(count))
        viable = [deal for deal in grown if sum(max(least - len(group), 0) for group in deal) <= len(gpus) - dealt]
        distinct = {sizes(deal): deal for deal in reversed(viable)}
        deals = [distinct[key] for key in sorted(distinct, key=lambda key: sum(size**2 for size, _ in key))[:_BEAM]]
    best = max(deals, key=sizes)
    return tuple(tuple(gpus[at] for at in group) for group in sorted(map(sorted, best)))


class _Dealer:
    def __init__(self, machine: Sequence[Gpu], options: LoadOptions, stages: int, plan_one: PlanOne) -> None:
        self._machine, self._options, self._stages, self._plan_one = machine, options, stages, plan_one
        self._least = max(stages, options.shard_count)  # GPUs for each replica
        self._pools = [] if options.device_map else pools(machine, options)
        self._plans: dict[tuple[tuple[Gpu, ...], str], Plan] = {}  # by their GPUs and the dtype that was asked for

    def plan(self, with_remedies: bool) -> Plan:
        count = self._options.replica_count
        usable = self._pools[-1] if self._pools else []
        if not self._options.device_map:
            raise_errors(check_kernels(self._machine, usable, self._options))
        if 0 < len(usable) < count * self._least:
            each = f" of {self._least} ranks each" * (self._least > 1)
            message = f"{count} replicas{each} need {count * self._least} GPUs, and have {len(usable)}."
            most = len(usable) // self._least
            raise refusal("gpu-missing", message, f"use --replicas {most}" if most else "leave --replicas out")
        deal = self._best_deal(count)
        dtypes = self._dtypes(deal)
        whole = _merged(self._plans_of(deal), dtypes, self._options)
        return whole if whole.fits else self._refused(whole, deal, with_remedies)

    def _best_deal(self, count: int) -> Deal:
        """Cards before Ampere may cost every replica its dtype, so they are dealt only if the others aren't enough."""
        best: Deal = ((),) * count
        for pool in (each for each in self._pools if len(each) >= count * self._least):
            tried = []
            for deal in self._deals(pool, count):
                tried.append(deal)
                if not any(self._badness(deal)):
                    break
            best = min(tried, key=self._badness)
            if all(plan.fits for plan in self._plans_of(best)):
                break
        return best

    def _deals(self, pool: Sequence[Gpu], count: int) -> Iterator[Deal]:
        """As few of the fastest cards as can be, if the choice is free, and then all that there is a use for.

        Cards that were listed, or are alike, are first dealt in equal runs: neighbours tend to have the best links.
        """
        options, fewest = self._options, count * self._least
        roomiest_first = roomiest(pool, options)
        fastest = sorted(roomiest_first, key=lambda gpu: -gpu.peaks.bandwidth)[:fewest]
        most = roomiest_first[:fewest] if options.shard_count > 1 else pool  # a rank has one card
        for chosen in (fastest, most) if options.gpus is None else (most,):
            gpus = [gpu for gpu in pool if gpu in chosen]
            size, rest = divmod(len(gpus), count)
            if not rest and (not options.chooses_gpus or len({(gpu.name, gpu.total) for gpu in gpus}) == 1):
                yield tuple(tuple(gpus[start : start + size]) for start in range(0, len(gpus), size))
            yield evenest_deal(gpus, count, self._least, options)

    def _badness(self, deal: Deal) -> tuple[int, ...]:
        """All zeros if every replica fits on its GPUs alone, with a useful context."""
        plans = self._plans_of(deal)
        wanted = self._options.requested_context or USEFUL_CONTEXTS[0]
        lacking = max(wanted - min(plan.max_context for plan in plans), 0)
        on_cpu = sum(plan.cpu_weights for plan in plans)
        return not all(plan.fits for plan in plans), max(map(_shortfall, plans)), on_cpu, lacking

    def _plans_of(self, deal: Deal) -> list[Plan]:
        return [self._plan(gpus, dtype) for gpus, dtype in zip(deal, self._dtypes(deal), strict=True)]

    def _dtypes(self, deal: Deal) -> list[str]:
        """The `dtype` option of each replica. One that would choose another than the oldest card's is given that."""
        asked = self._options.dtype
        plans = [self._plan(gpus, asked) for gpus in deal]
        capabilities = {gpu.index: gpu.capability for gpu in self._machine}
        oldest = min(plans, key=lambda plan: min((capabilities[gpu.index] for gpu in plan.gpus), default=(0, 0)))
        return [asked if plan.dtype == oldest.dtype else oldest.dtype for plan in plans]

    def _plan(self, gpus: tuple[Gpu, ...], dtype: str) -> Plan:
        if (gpus, dtype) not in self._plans:
            self._plans[gpus, dtype] = self._plan_one(self._options_for(gpus, dtype), list(gpus), False)
        return self._plans[gpus, dtype]

    def _options_for(self, gpus: Sequence[Gpu], dtype: str) -> LoadOptions:
        own = self._options.gpus if self._options.chooses_gpus or not gpus else [gpu.index for gpu in gpus]
        return replace(self._options, replicas=None, gpus=own, dtype=dtype)

    def _refused(self, whole: Plan, deal: Deal, with_remedies: bool) -> Plan:
        """Name the replica that lacks most, with the remedies that make all of them fit."""
        plans, count = self._plans_of(deal), len(deal)
        number = max(range(count), key=lambda at: (not plans[at].fits, _shortfall(plans[at])))
        worst, remedies = plans[number], list[Remedy]()
        cause = next(filter(is_shortfall, (*worst.findings, *whole.findings)))
        if with_remedies:
            fewer = (Remedy(f"--replicas {left}", {"replicas": left}) for left in range(count - 1, 0, -1))
            remedies += islice(filter(self._helps_all, fewer), 1)
            if not worst.fits:
                options = self._options_for(deal[number], self._dtypes(deal)[number])
                found = self._plan_one(options, list(deal[number]), True).remedies
                remedies += filter(self._helps_all, found)
        who = f"{count} replicas don't fit" if worst.fits else f"replica {number} of {count}, on {_where(worst)}"
        fix = listed(remedies) or "use fewer replicas, or a smaller model"
        error = replace(cause, message=f"{who}: {cause.message}", fix=fix)
        others = (each for each in whole.findings if not is_shortfall(each))
        return replace(whole, findings=(error, *others), remedies=tuple(remedies))

    def _helps_all(self, remedy: Remedy) -> bool:
        """A remedy that was found for one replica may take the GPUs of another, or not be enough there."""
        if remedy.new_gpus or "gpus" in remedy.options:
            return False
        try:
            changed = self._options.updated(**remedy.options)
            return plan_replicas(self._machine, changed, self._stages, self._plan_one, with_remedies=False).fits
        except SpanwiseError:
            return False


def _merged(plans: Sequence[Plan], dtypes: Sequence[str], options: LoadOptions) -> Plan:
    """What isn't a sum is that of the replica with the shortest context, and the speed is the slowest one's."""
    tightest = min(plans, key=lambda plan: plan.max_context)
    on_cpu, embeddings = sum(plan.cpu_weights for plan in plans), sum(plan.host_embedding for plan in plans)
    findings = [finding for plan in plans for finding in plan.findings]
    findings += filter(is_shortfall, check_host(on_cpu, options, bool(tightest.gpus), embeddings))
    rates = [(plan.speed.prefill if options.pools else plan.speed.decode) if plan.speed else 1 for plan in plans]
    replicas = []
    for plan, dtype, rate in zip(plans, dtypes, rates, strict=True):
        own: dict[str, object] = {"gpus": [gpu.index for gpu in plan.gpus]} if plan.gpus else {}
        replicas.append(Replica(own | ({} if dtype == options.dtype else {"dtype": dtype}), rate / max(rates)))
    where = "; ".join(map(_where, plans)) if tightest.gpus else "they share the processor"
    reasons = {topic: why for topic, why in tightest.reasons.items() if topic not in ("gpus", "split", "stages")}
    reasons["attention"] = "; ".join(dict.fromkeys(plan.reasons["attention"] for plan in plans))
    reasons["dtype"] = plans[dtypes.index(options.dtype)].reasons["dtype"]
    return replace(
        tightest,
        fits=not any(map(is_shortfall, findings)),
        gpus=tuple(gpu for plan in plans for gpu in plan.gpus),
        ranks=tuple(rank for plan in plans for rank in plan.ranks),
        shards=(),
        cpu_weights=on_cpu,
        host_embedding=embeddings,
        reasons={"replicas": f"{counted(len(plans), 'replica')}, as asked: {where}"} | reasons,
        findings=by_severity(findings),
        speed=plans[rates.index(min(rates))].speed,
        speculation=tightest.speculation if all(plan.speculation for plan in plans) else None,
        replicas=tuple(replicas),
    )


def _where(plan: Plan) -> str:
    return f"GPU {', '.join(str(gpu.index) for gpu in plan.gpus)}" if plan.gpus else "the CPU"


def _shortfall(plan: Plan) -> int:
    return sum(max(gpu.needed - gpu.available, 0) for gpu in plan.gpus)
