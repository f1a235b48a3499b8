import getpass
import json
import os
import re
import socket
import struct
from itertools import permutations

import psutil
import pynvml
import pytest
import torch
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from spanwise.diagnostics.doctor.pci import acs_state, iommu_mode
from spanwise.diagnostics.doctor.software import Driver, why_no_cuda
from spanwise.hardware import link_check
from spanwise.hardware.check_runner import anonymized
from spanwise.patches import safe_copies

PAIRS = set(permutations(range(3), 2))


def doctor(*flags, **options):
    return CliRunner().invoke(app, ["doctor", *flags], **options)


@pytest.mark.parametrize(
    ("fault", "described"),
    [
        ("peer-zeros", "^copies arrive as zeros"),
        ("peer-stale", "^copies leave the old contents"),
        ("peer-large", "^copies of 1.0 MiB and more"),
        ("peer-strided", "^gapped and converted copies"),
        ("peer-flaky", r"^\d+ of 168 copies"),
    ],
)
def test_the_probe_sees_how_a_link_fails_even_where_copies_are_guarded(fault, described):
    with spanwise.simulate("2xT4", [fault]), safe_copies.held():
        link = link_check.check_link(lambda seconds: None, 1, 0)
    assert link.status == "corrupt"
    assert re.match(described, link.detail)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "broken", "causes"),
    [
        ([], set(), []),
        (["peer-oneway"], {(0, 1), (0, 2), (1, 2)}, ["peer-copy"]),
        (["peer-flaky"], PAIRS, ["peer-copy"]),
        (["device-assert"], set(), ["device-assert"]),
    ],
)
def test_a_fault_is_reported_on_exactly_its_links(faults, broken, causes):
    result = doctor("--json", "--simulate", "A100,2xT4", *(f"--fault={fault}" for fault in faults))
    report = json.loads(result.stdout)
    statuses = {(link["source"], link["target"]): link["status"] for link in report["links"]}
    assert statuses == {pair: "corrupt" if pair in broken else "ok" for pair in PAIRS}
    assert ([finding["cause"] for finding in report["findings"]], result.exit_code) == (causes, len(causes))
    assert report["simulated"]
    assert not any(link["bandwidth"] for link in report["links"])
    assert [gpu["checks"]["SDPA flash"] for gpu in report["gpus"]] == ["ok", "unsupported", "unsupported"]
    assert "--skip-links" in result.stderr


@pytest.mark.slow
def test_after_a_hang_the_other_pairs_are_tested_and_no_process_is_left():
    before = psutil.Process().children(recursive=True)
    with spanwise.simulate("2xT4", ["peer-hang"]):
        report = spanwise.doctor()
    assert [(link.source, link.target, link.status) for link in report.links] == [(0, 1, "hang"), (1, 0, "hang")]
    assert all(words in report.findings[0].fix for words in ("NCCL_P2P_DISABLE=1", "vLLM", "llama.cpp"))
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.slow
def test_markdown_with_the_links_skipped_and_a_broken_package(tmp_path):
    (tmp_path / "xformers.py").write_text("raise ImportError(f'{__file__}: undefined symbol')")
    flags = "--simulate 2xT4 --fault peer-hang --with-flash-attn --skip-links --markdown"
    result = doctor(*flags.split(), env={"PYTHONPATH": str(tmp_path)})
    assert result.exit_code == 0
    for words in ("| from GPU 0 | - | untested |", "Simulated", "xformers.py: undefined", "[attention-unsupported]"):
        assert words in result.stdout
    assert tmp_path.name not in result.stdout


@pytest.mark.slow
def test_with_no_gpu():
    result = doctor(env={"CUDA_VISIBLE_DEVICES": ""})
    assert torch.__version__ in result.stdout
    assert "[gpu-missing]" in result.stdout


@pytest.mark.gpu
def test_real_gpus_compute_what_the_cpu_does():
    report = spanwise.doctor()
    assert [gpu.failures for gpu in report.gpus] == [{}] * torch.cuda.device_count()
    assert all(link.bandwidth for link in report.links if link.status == "ok")


@pytest.mark.slow
def test_direct_links_are_used_only_where_they_pass(llama_folder, caplog):
    with spanwise.simulate("2xT4", ["peer-oneway"]) as rig:
        model, _ = spanwise.load(llama_folder, gpus="all", links="direct")
        assert torch.equal(model(tiny.prompt_ids()).logits, tiny.tiny_model()(tiny.prompt_ids()).logits)
        assert rig.copies["cuda:1", "cuda:0"] == rig.peer_copies > 0
    assert "0->1: copies arrive as zeros" in caplog.text


@pytest.mark.parametrize(
    ("driver", "built_for", "said"),
    [
        (Driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND), "13.0", "warning[gpu-missing]: no NVIDIA driver"),
        (Driver(error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), "13.0", "fix: reboot"),
        (Driver("550.54", (12, 4), 2), None, "without CUDA"),
        (Driver("550.54", (12, 4), 2), "13.0", "built for CUDA 13.0, but driver 550.54 supports only 12.4"),
        (Driver("550.54", (12, 4), 2), "12.8", "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_why_cuda_is_unavailable(driver, built_for, said, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert said in str(why_no_cuda(driver, built_for))


def bridge_registers(control):
    return (
        bytes(0x100) + struct.pack("<2H", 1, 0x140 << 4).ljust(0x40, b"\0") + struct.pack("<4H", 0xD, 1, 0x1F, control)
    )


@pytest.mark.parametrize(
    ("group", "registers", "expected"),
    [
        ("DMA-FQ", bridge_registers(0x1D), ("translating", "on")),
        ("identity", bridge_registers(0), ("passthrough", "off")),
        (None, bytes(64), ("off", "unknown")),  # all that a user who isn't root may read
    ],
    ids=["translating", "passthrough", "off"],
)
def test_iommu_and_acs_from_sysfs(tmp_path, group, registers, expected):
    gpu = tmp_path / "pci0000:00" / "0000:00:01.1" / "0000:01:00.0"
    gpu.mkdir(parents=True)
    (gpu.parent / "config").write_bytes(registers)
    (tmp_path / gpu.name).symlink_to(gpu)
    if group:
        (tmp_path / "type").write_text(f"{group}\n")
        (gpu / "iommu_group").symlink_to(tmp_path)
    assert (iommu_mode(gpu.name, tmp_path), acs_state(gpu.name, tmp_path)) == expected
    assert (iommu_mode("0000:02:00.0", tmp_path), acs_state("0000:02:00.0", tmp_path)) == ("unknown", "unknown")


def test_errors_are_quoted_without_names():
    error = OSError(rf"/home/kim/env/a.so and C:\Users\kim\b.dll, {getpass.getuser()}@{socket.gethostname()}")
    assert anonymized(error) == "OSError: a.so and b.dll, <name>@<name>"
