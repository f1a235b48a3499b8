"""`spanwise plan`."""

from contextlib import nullcontext

from rich.console import Console

from spanwise.cli.command import Debug, Json, finish
from spanwise.cli.display import tell
from spanwise.cli.flags import LoadOptions, Model, Simulation
from spanwise.findings import SpanwiseError
from spanwise.quiet import quiet_libraries


def plan(
    *, model: Model, options: LoadOptions, simulation: Simulation, json: Json = False, debug: Debug = False
) -> None:
    """Say whether a model fits and is sound, without loading it. --simulate plans for other GPUs."""
    from spanwise.cli.plan_table import plan_table
    from spanwise.runtime.loading import Loader
    from spanwise.simulator.session import describing

    if simulation:
        tell(f"Simulated GPUs: {simulation}.")
    label = {"simulated": simulation is not None}
    try:
        with describing(simulation) if simulation else nullcontext(), quiet_libraries(not debug):
            made = Loader.prepare(model, options).plan
    except SpanwiseError as error:
        if not json:
            raise
        finish(error.findings, {"fits": False, "dtype": None, "device_map": {}, "gpus": [], **label})
    if not json:
        Console().print(plan_table(made))
    finish(made.findings, made.as_dict() | label if json else None)
