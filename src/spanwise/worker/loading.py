"""What the engine reports of a model that it loads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Progress
from spanwise.patches import loading_progress
from spanwise.planning.plan import Plan
from spanwise.runtime.loader import Loader


def placement_of(plan: Plan, config: EngineConfig) -> str:
    places, rank = ", ".join(map(str, dict.fromkeys(plan.device_map.values()))), config.rank
    where = f"in {rank.count} stages" if rank else "on the CPU" if places == "cpu" else f"on GPU {places}"
    return f"{plan.dtype} {where}"


@contextmanager
def reporting_progress(loader: Loader, notify: Callable[[Progress], None]) -> Iterator[None]:
    """Around the reading of the weights."""
    notify(Progress("loading"))
    with loading_progress.applied(lambda loaded: notify(Progress("loading", loaded)), bool(loader.needs.recipe)):
        yield
    notify(Progress("checking", 1))
