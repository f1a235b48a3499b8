"""What the doctor asks of a card, other than copies to another."""

from contextlib import closing

import pytest
import torch

from spanwise.diagnostics.doctor.gpu_checks import check_gpu
from spanwise.diagnostics.doctor.report import GRAPH, TRITON
from spanwise.hardware.check_runner import CheckRunner
from spanwise.kernels.paged.op import runs_on
from spanwise.utils.units import GiB

pytestmark = pytest.mark.gpu


def test_triton_and_a_graph_on_each_card(cards):
    for card in cards[:2]:
        outcomes = [check_gpu(lambda seconds: None, card.index, name) for name in (TRITON, GRAPH)]
        assert outcomes == ["ok" if runs_on(card) else "unsupported", "ok"]


def test_another_process_sees_that_the_card_is_in_use(cards, simulated, remark):
    held = torch.zeros(1 if simulated else 2 * GiB, dtype=torch.uint8, device=cards[0])  # more than a desktop's
    with closing(CheckRunner()) as runner:
        sign = runner.run("spanwise.diagnostics.doctor.software:survey").gpus[held.get_device()].in_use
    remark(sign)
    assert sign
