"""`spanwise plan`."""

import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import replace

from rich.console import Console

from spanwise.cli.command import Debug, Json, finish
from spanwise.cli.engine_flags import Stages, with_stages
from spanwise.cli.flags import Model, Simulation
from spanwise.cli.option_flags import LoadFlags
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, by_severity
from spanwise.patches import quiet_libraries
from spanwise.tuning.lookup import with_tuned_layout
from spanwise.utils.terminal import tell


def plan(
    *,
    model: Model,
    options: LoadFlags,
    stages: Stages = None,
    simulation: Simulation,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Say whether a model fits and is sound, without loading it. --simulate plans for other GPUs."""
    from spanwise.checkpoint.tasks import require_generation, with_task
    from spanwise.cli.plan_table import plan_table
    from spanwise.hardware.gpus import describe_gpus
    from spanwise.llm_engine import plan_engine
    from spanwise.planning.faster import faster_layouts
    from spanwise.simulator.builds import with_suitable_build
    from spanwise.simulator.session import describing

    if simulation:
        tell(f"Simulated GPUs: {simulation}.")
    label = {"simulated": simulation is not None}
    try:
        with ExitStack() as stack:
            stack.enter_context(nullcontext() if debug else quiet_libraries.held())
            stack.enter_context(redirect_stdout(sys.stderr))  # a model's own code may print
            notes: list[Finding] = []
            if simulation:
                stack.enter_context(describing(stack.enter_context(simulation.exported())))
                notes += stack.enter_context(with_suitable_build())
            config = with_stages(EngineConfig(model, options, debug=debug), stages)
            config = with_tuned_layout(config, notes.append)
            options, count = config.options, config.stages
            if count > 1:
                require_generation(model, options, why="runs without --stages")
            if options.shard_count > 1:
                require_generation(model, options, why="runs without --tensor-parallel")
            loader = plan_engine(model, with_task(model, options), count)
            if loader.whole_prompts and loader.plan.fits and count == options.shard_count == options.replica_count == 1:
                notes = [*notes, *filter(None, [loader.whole_prompts.note_on_load()])]
            faster = faster_layouts(loader.plan, loader.needs, describe_gpus()) if count == 1 else None
            reasons = loader.plan.reasons | ({"faster": faster} if faster else {})
            made = replace(loader.plan, reasons=reasons, findings=by_severity([*loader.plan.findings, *notes]))
    except SpanwiseError as error:
        if not json:
            raise
        finish(error.findings, {"fits": False, "dtype": None, "device_map": {}, "gpus": [], **label})
    if not json:
        Console().print(plan_table(made))
    finish(made.findings, made.as_dict() | label if json else None)
