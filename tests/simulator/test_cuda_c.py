"""Kernels in CUDA C on simulated cards, and the calls that the driver gets on real ones."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

import spanwise
from spanwise.kernels import cuda_driver, nvrtc
from spanwise.kernels.ops import define_cuda_op
from support.sass import compiled

SOURCE = """
extern "C" __global__ void __launch_bounds__(64) normalize(const T* rows, T* output, float factor, i64 stride) {
    Vector<T, 4> own = load<4>(rows + blockIdx.x * stride + 4 * threadIdx.x);
    float total = block_sum(float(own[0]) + float(own[1]) + float(own[2]) + float(own[3]));
    for (int each = 0; each < 4; each++) own[each] = T(float(own[each]) * factor / total);
    store(output + 4 * (blockIdx.x * blockDim.x + threadIdx.x), own);
}
"""
MISTAKES = """
extern "C" __global__ void mistaken(float* data, int mistake) {
    __shared__ float own[64];
    int at = threadIdx.x;
    if (mistake == 0) data[at + 1] = 0;
    if (mistake == 1) data[0] = load<4>(data + 1)[0];
    if (mistake == 2) own[at + 1] = 0;
    if (mistake == 3 && at < 32) __syncthreads();
    if (mistake == 4 && at % 2) data[at] = warp_sum(1);
    if (mistake == 5) own[at] = 1, data[at] = own[63 - at];
}
"""
NORMALIZE = nvrtc.kernel(SOURCE, "normalize", T=torch.float16)


def _launch(rows, factor):
    output = rows.new_empty(rows.shape)
    NORMALIZE.launch(len(rows), rows.shape[1] // 4, rows, output, factor, rows.stride(0))
    return output


normalize = define_cuda_op(
    "test_normalize(Tensor rows, float factor) -> Tensor", _launch, lambda rows, _: rows.new_empty(rows.shape)
)


def is_normalized(output, rows):
    return torch.allclose(output.cpu().float(), 3 * rows.float() / rows.float().sum(1, keepdim=True), rtol=1e-3)


def test_a_kernel_runs_on_its_tensors_gpu_and_its_traffic_is_measured():
    rows = torch.rand(5, 512).half() + 1
    with spanwise.simulate("T4,P40") as rig:
        given = rows.to("cuda:1")[:, :256]
        rig.start_roofline()
        output = normalize(given, 3.0)
        assert rig.bytes_moved == [{}, {"test_normalize": 2 * given.nbytes}]
        assert rig.kernels[1] == {"test_normalize": 1}
        assert rig.loads["normalize", "rows"] == given.nbytes
        assert is_normalized(output, rows[:, :256])
        with pytest.raises(RuntimeError, match="on one GPU"):
            NORMALIZE.launch(1, 64, given, output.to("cuda:0"), 1.0, 0)


def test_a_graph_replays_a_kernel_that_is_loaded_already():
    given = torch.rand(2, 3, 256).half() + 1
    with spanwise.simulate("T4"):
        rows, graph = given[0].cuda(), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match="must run once"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            normalize(rows, 3.0)
        normalize(rows, 3.0)
        with torch.cuda.graph(graph):
            output = normalize(rows, 3.0)
        for each in given:
            rows.copy_(each)
            graph.replay()
            assert is_normalized(output, each)


def test_the_fault_makes_its_result_wrong():
    rows = torch.rand(2, 256).half() + 1
    with spanwise.simulate("T4", ["kernel-wrong"]):
        assert is_normalized(normalize(rows.cuda(), 3.0).roll(-1, 1), rows)


@pytest.mark.parametrize(
    ("mistake", "complaint"), list(enumerate(["illegal memory", "misaligned", "out of bounds", "missed", "missed"]))
)
def test_a_mistake_that_a_card_may_not_forgive_loses_the_context(mistake, complaint):
    with spanwise.simulate("T4"):
        data = torch.zeros(128, device="cuda")[:64]
        with pytest.raises(RuntimeError, match=f"CUDA error: .*{complaint}"):
            nvrtc.kernel(MISTAKES, "mistaken").launch(1, 64, data, mistake)
        with pytest.raises(RuntimeError, match=complaint):
            data + 1


def test_a_missing_barrier_reads_nan_and_a_launch_has_limits():
    with spanwise.simulate("T4"):
        data, kernel = torch.zeros(64, device="cuda"), nvrtc.kernel(MISTAKES, "mistaken")
        kernel.launch(1, 64, data, 5)
        assert data.isnan().any()
        for grid, block in [((1, 65536), 64), (1, (64, 32))]:
            with pytest.raises(RuntimeError, match="invalid argument"):
                kernel.launch(grid, block, data, 5)
        with pytest.raises(struct.error):
            kernel.launch(1, 64, data, 2**31)


def test_nvrtc_compiles_for_a_named_card():
    result = compiled(NORMALIZE, (7, 5))
    assert (result.spilled, result.shared) == (0, 128)
    assert sum(each.startswith(("LDG.E.64", "STG.E.64")) for each in result.instructions) == 2
    with pytest.raises(RuntimeError, match=r"missing.* is undefined"):
        nvrtc.kernel(SOURCE, "normalize", T="missing").binary((7, 5))


def test_the_driver_gets_a_launch_in_the_gpus_own_context_and_stream(monkeypatch):
    calls = []

    def launch(*args):
        _, buffer, _, size, _ = args[-1]
        calls.append((args[1:8], args[8].value, ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)))

    def retain(context, gpu):
        context._obj.value = 100 + gpu.value

    driver = cuda_driver.Driver()
    driver._library = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda gpu, index: setattr(gpu._obj, "value", index),
        cuDevicePrimaryCtxRetain=retain,
        cuCtxPushCurrent_v2=lambda context: calls.append(context.value),
        cuCtxPopCurrent_v2=lambda _: calls.append("pop"),
        cuModuleLoadData=lambda _, image: calls.append(image[:4]),
        cuModuleGetFunction=lambda _, __, name: calls.append(name),
        cuLaunchKernel=launch,
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 2**40 + index)
    driver.load(NORMALIZE, torch.device("cuda", 1))((2, 3, 4), (64, 1, 1), b"a\0b", {})
    launched = (2, 3, 4, 64, 1, 1, 0), 2**40 + 1, b"a\0b"
    assert calls == [101, b"\x7fELF", "pop", 101, b"normalize", "pop", 101, launched, "pop"]
