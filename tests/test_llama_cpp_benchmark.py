"""The benchmark refuses a llama.cpp that would be too easy to beat."""

import pytest

from benchmarks.llama_cpp import check_build

AVX2 = "flags\t: fpu sse2 avx f16c fma avx2"
AVX512 = f"{AVX2} avx512f avx512_vnni"
FOR_AVX2 = "system_info: n_threads = 2 | CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | OPENMP = 1 |"


def server_that_logs(line, folder):
    (server := folder / "llama-server").write_text(f"#!/bin/sh\necho 'build 7 (abc)\n{line}' >&2\nexit 1\n")
    server.chmod(0o755)
    return server


def test_a_build_for_the_processor_is_taken(tmp_path):
    assert check_build(server_that_logs(FOR_AVX2, tmp_path), AVX2) == "build 7 (abc)"


@pytest.mark.parametrize(
    ("line", "cpuinfo", "words"),
    [
        ("system_info: n_threads = 2 | CPU : SSE3 = 1 | OPENMP = 1 |", AVX2, "processor's AVX, AVX2, FMA, F16C, so"),
        (FOR_AVX2.replace("AVX2 = 1", "AVX2 = 0"), AVX2, "processor's AVX2, so"),
        (FOR_AVX2, AVX512, "processor's AVX512_VNNI, AVX512, so"),
        ("unknown option", AVX2, "doesn't say"),
    ],
)
def test_a_build_without_its_vector_instructions_is_refused(line, cpuinfo, words, tmp_path):
    with pytest.raises(SystemExit, match=words):
        check_build(server_that_logs(line, tmp_path), cpuinfo)
