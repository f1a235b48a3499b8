"""Only a rank with the secret is heard, and what it sends is data."""

import os
import pickle
import stat
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgpack
import pytest
import torch

from spanwise import Finding, SpanwiseError
from spanwise.distributed import frames, rendezvous, secret
from spanwise.distributed.frames import Forged, Frames
from spanwise.distributed.rank_info import RankInfo
from spanwise.distributed.serialization import pack, unpack
from spanwise.engine.config import Rank

pytestmark = pytest.mark.transformers4
KEY = bytes(32)


def test_tensors_arrive_bit_for_bit():
    sent = [torch.randn(3, 5).bfloat16().T, torch.tensor(True), torch.empty(0, 2), torch.arange(3).expand(2, 3)[:, ::2]]
    torch.testing.assert_close(unpack(pack(sent)), sent, rtol=0, atol=0)


def test_plain_data_keeps_its_types_and_what_it_shares():
    shared = {None: (1, 1.0, True), (2, "a"): [b"", frozenset({3})]}
    sent = [shared, Counter("aab"), torch.Size([2]), torch.float16, slice(1), Finding("usage", "text"), shared]
    arrived = unpack(pack(sent))
    assert repr(arrived) == repr(sent)
    assert arrived[0] is arrived[-1]


@pytest.mark.parametrize("value", [os.getpid, partial(int), ThreadPoolExecutor, torch.nn.Identity()])
def test_code_is_not_sent(value):
    with pytest.raises(SpanwiseError, match="neither a tensor nor plain data"):
        pack([value])


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(os.getpid),
        msgpack.packb(["rpc", "os.getpid"]),
        msgpack.packb(["class", "subprocess", "Popen"]),
        msgpack.packb(["class", "spanwise.utils.subprocesses", "ChildProcess"]),
        msgpack.packb(["class", "spanwise.findings", "get_close_matches"]),
        msgpack.packb(["record", "Finding", ["dict"]]),
    ],
)
def test_a_message_cannot_name_code(data):
    with pytest.raises(ValueError, match=r"isn't allowed|extra data"):
        unpack(data)


def test_messages_of_any_length_arrive_and_are_unreadable_on_the_way(monkeypatch):
    monkeypatch.setattr(frames, "_PAYLOAD", 8)
    sender, receiver, messages = Frames(KEY, 0, 1), Frames(KEY, 0, 1), [b"", b"private", b"private!", b"private!" * 3]
    sent = [frame for message in messages for frame in sender.seal(message)]
    assert b"private" not in b"".join(sent)
    arriving = iter(sent)
    assert [receiver.open(arriving.__next__) for _ in messages] == messages


def test_a_frame_that_is_changed_repeated_or_another_s_is_refused():
    [frame] = Frames(KEY, 0, 1).seal(b"step")
    used = Frames(KEY, 0, 1)
    assert used.open(lambda: frame) == b"step"
    for receiver, given in [
        (used, frame),
        (Frames(KEY, 0, 1), bytes([frame[0] ^ 1]) + frame[1:]),
        (Frames(KEY, 1, 0), frame),
        (Frames(b"k" * 32, 0, 1), frame),
    ]:
        with pytest.raises(Forged):
            receiver.open(iter([given]).__next__)


def meet(store, *secrets):
    ranks = [Rank(number, 2, number, 2, str(store), secret=each) for number, each in enumerate(secrets)]
    with ThreadPoolExecutor() as threads:
        return [threads.submit(rendezvous.rendezvous, rank, RankInfo(), False, print) for rank in ranks]


def test_ranks_with_one_secret_get_a_fresh_key(tmp_path):
    first, second = ([each.result().key for each in meet(tmp_path / name, "same", "same")] for name in "ab")
    assert first[0] == first[1] != second[0] == second[1]


def test_ranks_with_different_secrets_refuse_each_other(tmp_path):
    for number, outcome in enumerate(meet(tmp_path / "store", "one", "another")):
        with pytest.raises(SpanwiseError, match=f"(?s)rank {1 - number} hasn't proved.*{secret.VARIABLE}"):
            outcome.result()


@pytest.mark.parametrize(("on_this_machine", "interface"), [(2, "lo"), (1, "eth7")])
def test_one_machine_stays_on_loopback(monkeypatch, on_this_machine, interface):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth7")
    monkeypatch.setattr(rendezvous.dist, "init_process_group", lambda *args, **options: None)
    rendezvous.connect(rendezvous.Meeting(None, [], ["", ""], KEY), Rank(0, 2, 0, on_this_machine, ""))
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_the_user_s_secret_is_made_once_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(secret.VARIABLE, raising=False)
    with ThreadPoolExecutor() as threads:
        [made] = set(threads.map(lambda _: secret.shared_secret(), range(8)))
    [file] = tmp_path.rglob("*secret")
    assert (file.read_text().strip(), stat.S_IMODE(file.stat().st_mode)) == (made, 0o600)
    monkeypatch.setenv(secret.VARIABLE, "a" * 16)
    assert secret.shared_secret() == "a" * 16
    monkeypatch.setenv(secret.VARIABLE, "password")
    with pytest.raises(SpanwiseError, match="fewer than 16"):
        secret.shared_secret()
