"""Two replicas: on two cards if there are two, and otherwise both on the one."""

from dataclasses import replace

import pytest

from gpu.answers import assert_right, mixed_requests
from gpu.engines import config_of, fast_path_notes, fast_paths_of
from gpu.workers import answers_from
from spanwise.distributed.launch import running_engine
from spanwise.planning.plan import Replica

pytestmark = pytest.mark.gpu


def test_two_replicas(cards, folder_of, best_dtype, remark):
    """With two cards, they are dealt by a process that is forked as the replicas are."""
    config, notes = config_of(folder_of("dense"), dtype=best_dtype, replicas=2), []
    if len(cards) > 1:
        config = replace(config, options=config.options.updated(gpus=[0, 1]))
    else:
        config = replace(config, replicas=(Replica({"gpus": [0]}),) * 2)
    with running_engine(config, notes.append) as engine:
        engine.wait_until_ready()
        answers = answers_from(engine, mixed_requests())
        for replica, card in zip(engine.replicas, cards * 2, strict=False):
            assert fast_paths_of(card) <= replica.model_info.fast_paths, fast_path_notes(notes)
        assert engine.restarts == 0
    assert_right(answers, folder_of("dense"), best_dtype, remark)
    assert {answer.events[-1].replica for answer in answers} == {0, 1}
