import threading

import pytest
import torch

import spanwise
import tiny
from support.servers import wait_for

COPIES = {
    "small": lambda: (torch.ones(8, device="cuda:0"), "cuda:1"),
    "large": lambda: (torch.ones(64 * 1024, device="cuda:0"), "cuda:1"),
    "downwards": lambda: (torch.ones(8, device="cuda:1"), "cuda:0"),
    "transposed": lambda: (torch.ones(4, 8, device="cuda:0").t(), "cuda:1"),
    "gapped": lambda: (torch.ones(4, 8, device="cuda:0")[:, :3], "cuda:1"),
    "cast": lambda: (torch.ones(8, device="cuda:0"), "cuda:1", torch.float16),
    "to the host": lambda: (torch.ones(8, device="cuda:0"), "cpu"),
}
BETWEEN_GPUS = set(COPIES) - {"to the host"}


def arrives(source, *target):
    return bool((source.to(*target) == 1).all())


@pytest.mark.parametrize(
    ("faults", "lost"),
    [
        ([], set()),
        (["peer-zeros"], BETWEEN_GPUS),
        (["peer-stale"], BETWEEN_GPUS),
        (["peer-large"], {"large"}),
        (["peer-oneway"], BETWEEN_GPUS - {"downwards"}),
        (["peer-strided"], {"gapped", "cast"}),
        (["peer-large", "peer-strided"], {"large", "gapped", "cast"}),
    ],
)
def test_a_fault_loses_exactly_its_copies(faults, lost):
    with spanwise.simulate("2xT4", faults) as rig:
        assert {name for name, make in COPIES.items() if not arrives(*make())} == lost
        assert rig.peer_copies == len(BETWEEN_GPUS)


def test_a_stale_destination_keeps_its_contents():
    with spanwise.simulate("2xT4", ["peer-stale"]):
        assert torch.full((2,), 7, device="cuda:1").copy_(torch.ones(2, device="cuda:0")).tolist() == [7, 7]


def test_a_flaky_link_loses_the_same_tenth_every_time():
    def run():
        with spanwise.simulate("2xT4", ["peer-flaky"]):
            return [arrives(*COPIES["small"]()) for _ in range(500)]

    assert run() == run()
    assert 30 < run().count(False) < 70


def test_a_hung_copy_lasts_until_the_simulation_ends():
    with spanwise.simulate("2xT4", ["peer-hang"]) as rig:
        source, target = torch.ones(1, device="cuda:0"), torch.ones(1, device="cuda:1")
        thread = threading.Thread(target=target.copy_, args=(source,))
        thread.start()
        wait_for(lambda: rig.copies["cuda:0", "cuda:1"])
        thread.join(0.3)
        assert thread.is_alive()
    thread.join(60)
    assert not thread.is_alive()


def test_the_device_assert_comes_partway_through_an_answer():
    with spanwise.simulate("T4", ["device-assert"]):
        model, steps = tiny.tiny_model().cuda(), []
        model.lm_head.register_forward_hook(lambda *_: steps.append(1))
        with pytest.raises(RuntimeError, match="device-side assert"):
            model.generate(tiny.prompt_ids().cuda(), **tiny.GREEDY)
        assert len(steps) == 4


def test_different_cards_can_round_differently():
    rows, matrix = torch.randn(4, 32).bfloat16(), torch.randn(32, 64).bfloat16()
    with spanwise.simulate("2xT4,A40,P40", faults=["card-rounding"]):
        products = [(rows.cuda(index) @ matrix.cuda(index)).cpu() for index in (0, 1, 2, 3, 3)]
    assert [[torch.equal(one, other) for other in products].count(True) for one in products] == [2, 2, 1, 2, 2]
    for product in products:
        torch.testing.assert_close(product, rows @ matrix, rtol=2**-7, atol=0)
