"""The runtime for kernels in C: its bindings, its vectors on each kind of processor, and its cache."""

import errno
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spanwise.kernels import cc
from spanwise.utils import build_cache

SOURCE = """
#include "vectors.h"
int omp_get_num_threads(void);

KERNEL void convert(const void *source, int from, void *target, int to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(target, i, to, load_some(source, i, from, count - i), count - i);
}

KERNEL void exponentials(float *values, int64_t count, float factor, const float *unused) {
    for (int64_t i = 0; i < count; i += LANES)
        store(values, i, FLOAT32, exponential(load(values, i, FLOAT32) * factor));
}

KERNEL void count_threads(int32_t *count) {
    #pragma omp parallel
    *count = omp_get_num_threads();
}
"""
HAS_AVX2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"


@pytest.fixture(scope="module", params=["", "avx2", "default"] if HAS_AVX2 else [""])
def kernels(request, tmp_path_factory):
    (path := tmp_path_factory.mktemp("source") / "test.c").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATEN_CPU_CAPABILITY", request.param)
        return cc.load(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_pytorchs(kernels, dtype):
    every = torch.arange(-(2**15), 2**15 - 3).short().view(dtype)
    between = (every[1:].float() + every[:-1].float()) / 2
    for source, wanted in (every, torch.float32), (torch.cat([between, between * 1.0001, between * 3]), dtype):
        target = torch.full((len(source) + 1,), 7, dtype=wanted)
        kernels.convert(source, cc.DTYPES[source.dtype], target, cc.DTYPES[wanted], len(source))
        torch.testing.assert_close(target[:-1], source.to(wanted), rtol=0, atol=0, equal_nan=True)
        assert target[-1] == 7


def test_exponential(kernels):
    values = torch.cat([torch.linspace(-43, 43, 1021), torch.tensor([-torch.inf, torch.inf, torch.nan])])
    expected = (2 * values).exp()
    kernels.exponentials(values.data_ptr(), len(values), 2, None)
    torch.testing.assert_close(values, expected, rtol=3e-7, atol=0, equal_nan=True)


def test_threads_are_pytorchs(kernels):
    before, count = torch.get_num_threads(), torch.zeros(1, dtype=torch.int32)
    torch.set_num_threads(3)
    try:
        kernels.count_threads(count)
    finally:
        torch.set_num_threads(before)
    assert count == 3


def test_wrong_arguments_raise(kernels):
    with pytest.raises(TypeError, match="takes 1 arguments"):
        kernels.count_threads()
    with pytest.raises(AttributeError, match="data_ptr"):
        kernels.count_threads("text")


def test_failures_say_why(tmp_path, monkeypatch):
    (path := tmp_path / "broken.c").write_text("KERNEL void broken(int a) { b = a; }")
    with pytest.raises(cc.CompileError, match=r"^broken\.c:1"):
        cc.load(path)
    monkeypatch.setenv("CC", str(tmp_path / "none"))
    with pytest.raises(cc.CompileError, match=r"no C compiler at .*none, which CC names"):
        cc.load(path)


@pytest.mark.parametrize(("compiler", "works"), [("", True), ("false", False), ("cc -nostdinc", False), ("/", False)])
def test_a_compiler_counts_only_if_it_works(monkeypatch, compiler, works):
    monkeypatch.setenv("CC", compiler)
    assert cc.has_compiler() == works


def test_a_file_is_built_once_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv(build_cache.VARIABLE, str(tmp_path / "kernels"))
    builds = []

    def built(facts):
        return build_cache.built(facts, ".bin", lambda path: builds.append(path.write_text(facts)))

    assert built("one") == built("one") != built("two")
    assert len(builds) == 2
    built("one").write_text("on")
    assert built("one").read_text() == "one"
    assert (tmp_path / "kernels").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("trouble", ["off", "unwritable", "shared"])
def test_without_a_private_folder_files_last_for_the_process(tmp_path, monkeypatch, trouble):
    monkeypatch.delenv(build_cache.VARIABLE)
    monkeypatch.setenv("SPANWISE_CACHE", {"off": "off", "unwritable": os.devnull}.get(trouble, str(tmp_path)))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    path = build_cache.built(trouble, ".bin", lambda path: path.write_text("code"))
    assert path.read_text() == "code"
    assert not path.is_relative_to(tmp_path)
    assert build_cache.built(trouble, ".bin", pytest.fail) == path


@pytest.mark.parametrize("trouble", ["full", "noexec"])
def test_a_library_goes_elsewhere_if_the_folder_is_of_no_use(tmp_path, monkeypatch, trouble):
    def write_bytes(path, content, write=Path.write_bytes):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return write(path, content)

    monkeypatch.setenv(build_cache.VARIABLE, str(tmp_path))
    if trouble == "full":
        monkeypatch.setattr(Path, "write_bytes", write_bytes)
    else:
        monkeypatch.setattr(os, "statvfs", lambda folder: SimpleNamespace(f_flag=os.ST_NOEXEC))
    path = build_cache.built(trouble, ".so", lambda path: path.write_bytes(b"code"))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("code", [])
    assert build_cache.built(trouble, ".so", pytest.fail) == path


def test_temporary_files_outlast_a_fork_but_not_their_process(tmp_path):
    script = """
import os, sys
from spanwise.utils import build_cache
path = build_cache.built("", ".bin", lambda path: path.touch())
os.wait() if os.fork() else sys.exit()
assert path.exists()
"""
    variables = {"TMPDIR": str(tmp_path), "SPANWISE_CACHE": "off", build_cache.VARIABLE: ""}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert not list(tmp_path.iterdir())
