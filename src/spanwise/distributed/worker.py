"""What the worker process of a pipeline's rank runs."""

import transformers

from spanwise.distributed.follower import Follower
from spanwise.distributed.leader import Leader
from spanwise.distributed.rendezvous import TorchrunEnded
from spanwise.engine.config import EngineConfig
from spanwise.engine_process import EngineProcess, worker_process
from spanwise.frontend.failures import failure_of
from spanwise.utils.subprocesses import Channel


def main(channel: Channel, config: EngineConfig) -> None:
    assert config.rank
    with worker_process(channel, config):
        try:
            if config.rank.number == 0:
                EngineProcess(channel, config, Leader).run()
            else:
                transformers.logging.disable_progress_bar()
                Follower(config, lambda event: channel.send([(None, event)])).run()
        except TorchrunEnded as error:  # a new worker wouldn't help, so this one doesn't count as lost
            channel.send([(None, failure_of(error, config.debug))])
