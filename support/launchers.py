"""A launcher whose engines only pretend to run."""

import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Failed, Finished, ModelInfo, Progress
from spanwise.findings import SpanwiseError
from spanwise.server import planner_worker
from spanwise.server.launching.catalog import Catalog
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.state import StateFile
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel

PLANNER = SimpleNamespace(gpus=planner_worker._gpus, plan=planner_worker._plan)  # in this process
INFO = ModelInfo("on the CPU", served_context=256, max_images=0, has_template=True, takes_tools=True)


class PretendEngine:
    """It loads when `loaded` is set, and ends each request at once."""

    restarts, notes, replicas, progress = 0, (), (), Progress("loading")

    def __init__(self, config, loads_at_once=True):
        self.config, self.failure, self.requests = config, None, []
        self.loaded, self.ended = threading.Event(), threading.Event()
        if loads_at_once:
            self.loaded.set()

    @property
    def ready(self):
        return self.loaded.is_set() and not self.failure

    @property
    def model_info(self):
        return INFO if self.loaded.is_set() else None

    def wait_until_ready(self):
        while not self.loaded.is_set():
            if self.ended.is_set():
                raise SpanwiseError()
            time.sleep(0.01)

    def wait_until_ended(self):
        self.ended.wait()

    def request_counts(self):
        return 0, 0

    def submit(self, request, deliver):
        self.requests.append(request)
        deliver(Finished("stop", 1, 0))
        return lambda: None

    def close(self, error: Failed | None = None):
        self.failure = self.failure or error
        self.ended.set()


@contextmanager
def pretending(root, planner=PLANNER, configured=(), loads_at_once=True, **limits):
    """`launcher.loads` has the uid of each model that has been started."""
    loads, registry = [], ModelRegistry()

    def start(config, listing):
        loads.append(listing.uid)
        return ServedModel(PretendEngine(config, loads_at_once), listing.names, 256, listing.sampling)

    catalog = Catalog(EngineConfig("", LoadOptions()), root, configured)
    with closing(StateFile(root / "state.json")) as saved, closing(registry):
        launcher = Launcher(catalog, LoadOptions(**limits), saved, registry, planner, start)
        launcher.loads, launcher.registry = loads, registry
        launcher.restore()
        yield launcher
