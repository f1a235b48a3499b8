"""What the worker process of a rank runs, in a pipeline or in tensor parallelism."""

import time

import transformers

from spanwise.distributed.follower import ShardFollower, StageFollower
from spanwise.distributed.leader import PipelineLeader, ShardLeader
from spanwise.distributed.lockstep import OutOfStep
from spanwise.distributed.rendezvous import TorchrunEnded
from spanwise.engine.config import RANK_TIMEOUT, EngineConfig
from spanwise.engine.events import Failed
from spanwise.engine_process import EngineProcess, worker_process
from spanwise.frontend.failures import failure_of
from spanwise.utils.subprocesses import Channel


def main(channel: Channel, config: EngineConfig) -> None:
    assert config.rank
    is_sharded = config.options.shard_count > 1
    with worker_process(channel, config):
        try:
            if config.rank.number == 0:
                EngineProcess(channel, config, ShardLeader if is_sharded else PipelineLeader).run()
            else:
                transformers.logging.disable_progress_bar()
                follower = ShardFollower if is_sharded else StageFollower
                follower(config, lambda event: channel.send([(None, event)])).run()
        except OutOfStep as error:
            time.sleep(RANK_TIMEOUT * error.follows_a_loss)
            channel.send([(None, Failed((error.finding,), lost=True))])
        except TorchrunEnded as error:  # a new worker wouldn't help, so this one doesn't count as lost
            channel.send([(None, failure_of(error, config.debug))])
