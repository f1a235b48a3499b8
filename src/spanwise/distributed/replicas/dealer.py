"""The child process that plans a model's replicas before any is loaded, since their client has no torch."""

from spanwise.checkpoint.tasks import require_generation, with_task
from spanwise.engine.config import EngineConfig
from spanwise.engine_process import worker_process
from spanwise.llm_engine import plan_engine
from spanwise.utils.subprocesses import Channel


def main(channel: Channel, config: EngineConfig) -> None:
    """Like a worker, it sends a list with one `(None, event)`: the plan's `replicas`, or `Failed`."""
    with worker_process(channel, config):
        if not config.is_serving:
            require_generation(config.model, config.options)
        loader = plan_engine(config.model, with_task(config.model, config.options), config.stages)
        loader.check()
        channel.send([(None, loader.plan.replicas)])
    channel.receive()  # until it is stopped
