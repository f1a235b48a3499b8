import pytest
import torch

from spanwise.kernels.kv_quantization import dequantize, entry_size, keep_close, quantize, stored_bytes

pytestmark = pytest.mark.transformers4
EACH_DTYPE = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@EACH_DTYPE
@pytest.mark.parametrize("size", [4, 24, 32, 36, 80, 128, 576])
def test_an_outlier_costs_only_its_own_group(size, dtype):
    values = torch.randn(2, 3, 5, size, generator=torch.Generator().manual_seed(0)).to(dtype).transpose(1, 2)
    values[..., 0] = 1000
    entries = quantize(values)
    assert (entries[0, 0, 0].nbytes, entry_size(entries)) == (stored_bytes(size, dtype), size)
    errors = dequantize(entries, dtype).float() - values
    for error, group in zip(errors.split(32, -1), values.float().split(32, -1), strict=True):
        assert (error.abs() <= group.abs().amax(-1, keepdim=True) * (0.502 / 127 + torch.finfo(dtype).eps / 2)).all()


@EACH_DTYPE
def test_extreme_entries(dtype):
    largest = torch.finfo(dtype).max / 2
    values = torch.tensor([0, 1e-5, largest, torch.inf, torch.nan])[:, None].repeat(1, 8).to(dtype)
    restored = dequantize(quantize(values), dtype)
    torch.testing.assert_close(restored[:3], values[:3], rtol=0.01, atol=3e-6)
    assert not restored[3:].isfinite().any()


def test_a_repeated_step_keeps_flipped_codes_but_no_wrong_entry():
    values = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    new = quantize(values)
    old = quantize(torch.stack([values[0] + 0.002, values[1] * 1.02, values[0], values[3] * torch.nan]))
    assert not torch.equal(old[0], new[0])
    assert torch.equal(keep_close(old, new, torch.float32, 1e-3), torch.cat([old[:1], new[1:]]))
