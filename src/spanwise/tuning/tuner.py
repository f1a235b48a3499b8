"""Tries a model's layouts one after the other, and chooses one. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from spanwise.diagnostics.bench.isolation import Isolation
from spanwise.diagnostics.bench.job import Job, Workload
from spanwise.diagnostics.bench.report import Comparison
from spanwise.diagnostics.bench.verdicts import failure_finding
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, by_severity
from spanwise.tuning.choices import Choice, Layout, options_that_matter, remember
from spanwise.tuning.report import Report, Result, Survey
from spanwise.tuning.trial import run_trial
from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import Start

SURVEY = f"{__package__}.survey"
_PLAIN_SIDE = "spanwise.diagnostics.bench.plain_side"
_PRELOADED = (SURVEY, _PLAIN_SIDE, "spanwise.distributed.worker")
_WORTHWHILE = 1.05  # times the default's speed. Less may be noise, and isn't worth more processes
_OPTIMISM = 1.15  # by how much a layout may beat its estimate, beyond what the others have
_PATIENCE = 4, 120  # a trial may take so many times as long as the longest that ended well, and so many seconds more


@dataclass(frozen=True)
class Tuner:
    config: EngineConfig
    workload: Workload
    users: int
    time_limit: float  # seconds for all the trials
    progress: Callable[[str], None]

    def tune(self) -> Report:
        """Raises if the model can't be planned. Whatever fails after that is in the report."""
        with fork_server(_PRELOADED) as start:
            isolation = Isolation(self.progress, self.time_limit, start=start)
            outcome = isolation.run(self.config.model, f"{SURVEY}:survey", self.config, self.workload, self.users)
            if (survey := outcome.last(Survey)) is None:
                raise SpanwiseError(*outcome.failure)
            results, failures = self._checked(self._trials(survey, start), survey, isolation)
        chosen = fastest_sound(results)
        findings = [*outcome.every(Finding), *failures, *_findings(results, chosen)]
        if chosen:
            findings += self._remember(chosen.layout, survey)
        return Report(self.config.model, self.users, survey.workload, tuple(results), chosen, by_severity(findings))

    def _trials(self, survey: Survey, start: Start) -> list[Result]:
        """The default, which the others must beat, and then the best first by the roofline."""
        default, *others = survey.layouts
        deadline, results = monotonic() + self.time_limit, list[Result]()
        for layout in (default, *sorted(others, key=lambda each: -(each.estimate or 0))):
            left = deadline - monotonic()
            if why := why_it_cannot_win(layout, results, self.users) or (left <= 0 and "out of time"):
                results.append(Result(layout, skipped=why))
                continue
            self.progress(f"Trying {layout.name}.")
            longest = max((each.seconds for each in results if each.answers), default=None)
            limit = left if longest is None else min(left, _PATIENCE[0] * longest + _PATIENCE[1])
            config = replace(self.config, options=survey.options)
            results.append(run_trial(config, layout, survey, self.users, limit, start))
        return results

    def _checked(
        self, results: list[Result], survey: Survey, isolation: Isolation
    ) -> tuple[list[Result], list[Finding]]:
        """With their logits beside the plain path's. That loads once, so the losers' cost next to nothing."""
        if not (answered := [each for each in results if each.answers]):
            return results, []
        options = replace(survey.options, speculate=None)
        job, title = Job(self.config.model, options, survey.workload, self.config.debug), "the plain path"
        limit = _PATIENCE[0] * max(each.seconds for each in answered) + _PATIENCE[1]
        answers = (each.answers for each in answered)
        outcome = replace(isolation, time_limit=limit, load_limit=limit).run(
            title, f"{_PLAIN_SIDE}:run", job, survey.placement, *answers
        )
        comparisons = iter(outcome.every(Comparison))
        checked = [replace(each, logits=next(comparisons, None)) if each.answers else each for each in results]
        return checked, [failure_finding(title, outcome, "warning")] if outcome.failure else []

    def _remember(self, layout: Layout, survey: Survey) -> list[Finding]:
        try:
            remember(self.config.model, Choice(survey.identity, options_that_matter(self.config), self.users, layout))
        except SpanwiseError as error:
            return error.findings
        return []


def why_it_cannot_win(layout: Layout, results: Sequence[Result], users: int) -> str | None:
    """No layout is expected to beat its estimate by much more than any other has, as all do with speculation."""
    if layout.replicas > users:
        return "more replicas than users"
    known = [(each.speed, each.layout.estimate) for each in results if each.speed and each.layout.estimate]
    if not (known and layout.estimate):
        return None
    at_best = layout.estimate * _OPTIMISM * max(1, *(speed / estimate for speed, estimate in known))
    return "its estimate is too low" if at_best < max(speed for speed, _ in known) else None


def fastest_sound(results: Sequence[Result]) -> Result | None:
    """Of those whose logits are the plain path's. The first is the default, which wins unless it is clearly slower."""
    sound = [each for each in results if each.logits and each.logits.agree]
    return max(sound, key=lambda each: each.speed * (_WORTHWHILE if each is results[0] else 1), default=None)


def _findings(results: Sequence[Result], chosen: Result | None) -> Iterator[Finding]:
    for each in results:
        if each.failure:
            yield replace(
                each.failure, message=f"{each.layout.name} failed: {each.failure.message}", severity="warning"
            )
        elif each.logits and not each.logits.agree:
            message = f"the logits of {each.layout.name} are not those of the plain path, so it can't be trusted here."
            yield Finding("fast-path", message, "please report this, with the output of spanwise tune --json")
    if not chosen:
        yield Finding("tuning", "no layout has both run and passed the check of its logits, so none is chosen.")
