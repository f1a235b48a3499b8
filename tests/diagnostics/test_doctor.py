import getpass
import json
import os
import pkgutil
import re
import socket
import struct
import subprocess
import sysconfig
from itertools import permutations
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from spanwise.diagnostics.doctor import diagnose
from spanwise.diagnostics.doctor.pci import acs_state, iommu_mode
from spanwise.diagnostics.doctor.software import Driver, why_no_cuda
from spanwise.hardware import link_check
from spanwise.hardware.check_runner import CheckRunner, anonymized
from spanwise.hardware.occupancy import busy_gpus
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.patches import safe_copies
from spanwise.simulator.config import SimulatorConfig
from spanwise.simulator.session import describing
from spanwise.utils.scoped import patched
from spanwise.utils.units import GiB, MiB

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
    assert [(gpu["checks"]["Triton"], gpu["checks"]["CUDA graph"]) for gpu in report["gpus"][:2]] == [
        ("ok", "ok"),
        ("unsupported", "ok"),
    ]
    assert "--skip-links" in result.stderr


class InThisProcess(CheckRunner):
    def run(self, check, *args):
        return pkgutil.resolve_name(check)(lambda seconds: None, *args)


@pytest.fixture
def quick_doctor(monkeypatch):
    monkeypatch.setattr(diagnose, "CheckRunner", InThisProcess)
    monkeypatch.setattr(diagnose, "PACKAGES", ())
    monkeypatch.setattr(link_check, "REPEATS", {4: 1})


@pytest.mark.parametrize("include_busy", [False, True])
def test_a_gpu_that_is_in_use_is_not_touched_unless_asked(quick_doctor, include_busy):
    with spanwise.simulate("3xT4", ["gpu-busy"]) as rig:
        report = diagnose.diagnose(True, lambda risk: None, include_busy=include_busy)
        assert bool(rig.peak_memory[2]) == include_busy
    assert [gpu.in_use for gpu in report.gpus] == ["", "", "it has 1 other CUDA program"]
    tested = {(link.source, link.target) for link in report.links if link.status == "ok"}
    assert tested == (PAIRS if include_busy else {(0, 1), (1, 0)})
    assert any("--include-busy" in finding.fix for finding in report.findings) != include_busy


def process(pid, size=None):
    return SimpleNamespace(pid=pid, usedGpuMemory=size)


@pytest.mark.parametrize(
    ("computing", "drawing", "used", "display", "is_busy"),
    [
        pytest.param([], [], 3 * MiB, 0, False, id="idle"),
        pytest.param([process(7)], [process(8)], 3 * MiB, 1, True, id="a small job"),
        pytest.param([process(os.getpid(), 9 * GiB)], [], 9 * GiB, 0, False, id="the caller"),
        pytest.param([process(7)], [process(7), process(8)], GiB, 1, False, id="a desktop with a browser"),
        pytest.param([process(7)], [process(7)], 9 * GiB, 1, True, id="a job that also draws"),
        pytest.param([], [], 400 * MiB, 0, True, id="a job outside the container"),
        pytest.param(None, None, GiB, 1, False, id="a desktop whose processes are hidden"),
        pytest.param(None, None, 9 * GiB, 1, True, id="a job whose process is hidden"),
        pytest.param([process(7)], [], None, 0, True, id="no figures for memory"),
    ],
)
def test_what_counts_as_use(computing, drawing, used, display, is_busy):
    def giving(answer):
        def query(*_):
            if answer is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return query

    answers = {"ComputeRunningProcesses": computing, "GraphicsRunningProcesses": drawing, "DisplayActive": display}
    answers["MemoryInfo"] = used and SimpleNamespace(used=used)
    queries = {f"nvmlDeviceGet{name}": giving(answer) for name, answer in answers.items()}
    with describing(SimulatorConfig.parse("T4")), patched(pynvml, **queries):
        assert bool(busy_gpus([0])) == is_busy


def test_direct_links_leave_a_busy_gpu_out(llama_folder, caplog):
    with spanwise.simulate("2xT4", ["gpu-busy"]) as rig:
        model, _ = spanwise.load(llama_folder, gpus="all", links="direct")
        model(tiny.prompt_ids())
        assert rig.peer_copies == 0
    assert "0->1: GPU 1 is in use (it has 1 other CUDA program)" in caplog.text


def test_wrong_fast_paths_are_warnings(quick_doctor):
    with spanwise.simulate("A40", ["kernel-wrong", "graph-wrong"]):
        report = spanwise.doctor()
    assert report.gpus[0].failures == {"Triton": "differs from the CPU", "CUDA graph": "differs from the CPU"}
    assert [(finding.cause, finding.severity) for finding in report.findings] == [("fast-path", "warning")] * 2


def test_what_triton_lacks_is_named(quick_doctor, monkeypatch, tmp_path):
    def build(*_):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(TritonProduct, "product", build)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with spanwise.simulate("A40"), patched(sysconfig, get_path=lambda *_: str(tmp_path)):
        [finding] = spanwise.doctor().findings
    assert "there is no C compiler and no Python.h" in finding.message


@pytest.mark.slow
@pytest.mark.cold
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
    assert [(gpu.in_use, gpu.failures) for gpu in report.gpus] == [("", {})] * torch.cuda.device_count()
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
