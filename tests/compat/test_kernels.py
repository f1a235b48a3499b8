"""The stand-ins, against attention written out in full."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spanwise
from spanwise.compat.stand_ins import flash, padding, xformers
from spanwise.kernels import attention
from spanwise.patches.attention_packages import routed_kernels
from spanwise.utils.scoped import patched


def reference(q, k, v, causal=False, window_size=(-1, -1), softcap=0, softmax_scale=None, alibi_slopes=None, bias=None):
    output = torch.zeros(q.shape)
    for row in range(q.shape[1]):
        own, (before, after) = row + k.shape[1] - q.shape[1], window_size
        after = 0 if causal else after
        seen = [j for j in range(k.shape[1]) if (before < 0 or j >= own - before) and (after < 0 or j <= own + after)]
        for head in range(q.shape[2] if seen else 0):
            shared = head // (q.shape[2] // k.shape[2])
            scores = (k[:, seen, shared] * q[:, row, None, head]).sum(-1) * (softmax_scale or q.shape[3] ** -0.5)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if alibi_slopes is not None:
                scores = scores - alibi_slopes[head] * (torch.tensor(seen) - own).abs()
            if bias is not None:
                scores = scores + bias[:, head, row, seen]
            output[:, row, head] = (scores.softmax(-1)[..., None] * v[:, seen, shared]).sum(1)
    return output


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def qkv(queries, keys, shared_heads=4, batch=2):
    return random(batch, queries, 4, 8), *random(2, batch, keys, shared_heads, 8)


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "causal": st.booleans(),
        "window_size": st.tuples(st.integers(-1, 5), st.integers(-1, 5)),
        "softcap": st.just(1.5),
        "softmax_scale": st.just(0.7),
        "alibi_slopes": st.just(torch.tensor([0.1, 0.2, 0.3, 0.4])),
    },
)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2, 4]), OPTIONS)
def test_dense(queries, keys, shared_heads, options):
    q, k, v = qkv(queries, keys, shared_heads)
    with patched(attention, ROWS=4):
        torch.testing.assert_close(flash.flash_attn_func(q, k, v, **options), reference(q, k, v, **options))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=3), st.integers(1, 2), OPTIONS)
def test_varlen(lengths, repeats, options):
    sequences = [qkv(queries, keys, 2, batch=1) for queries, keys in lengths * repeats]
    q, k, v = (torch.cat(parts, 1)[0] for parts in zip(*sequences, strict=True))
    bounds = torch.tensor([(0, 0), *lengths * repeats]).cumsum(0).int().T
    expected = torch.cat([reference(*sequence, **options) for sequence in sequences], 1)[0]
    torch.testing.assert_close(flash.flash_attn_varlen_func(q, k, v, *bounds, 4, 4, **options), expected)
    packed = flash.flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), *bounds, 4, 4, **options)
    torch.testing.assert_close(packed, expected)


def test_packed_and_padded():
    q, k, v = qkv(5, 5)
    packed, expected = torch.stack([q, k, v], 2), reference(q, k, v, causal=True)
    torch.testing.assert_close(flash.flash_attn_qkvpacked_func(packed, 0.0, None, True), expected)
    torch.testing.assert_close(flash.flash_attn_kvpacked_func(q, packed[:, :, 1:], causal=True), expected)
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    tokens, indices, bounds, longest = padding.unpad_input(packed, mask)
    assert (bounds.tolist(), longest) == ([0, 3, 8], 5)
    output = flash.flash_attn_varlen_qkvpacked_func(tokens, bounds, longest, causal=True)
    torch.testing.assert_close(padding.pad_input(output, indices, 2, 5), expected * mask[..., None, None])


def test_xformers():
    run, (q, k, v), bias = xformers.memory_efficient_attention, qkv(3, 5), random(2, 4, 3, 5)
    close = torch.testing.assert_close
    close(run(q, k, v, bias, scale=0.5), reference(q, k, v, bias=bias, softmax_scale=0.5))
    close(run(q[:, :, 0], k[:, :, 0], v[:, :, 0], bias[:, 0]), reference(q, k, v, bias=bias)[:, :, 0])
    close(run(q, k, v, xformers.LowerTriangularMask()), reference(q, k[:, :3], v[:, :3], causal=True))
    close(run(q, k, v, xformers.LowerTriangularFromBottomRightMask()), reference(q, k, v, causal=True))
    grouped = run(q.unflatten(2, (2, 2)), k[:, :, :2, None], v[:, :, :2, None])
    close(grouped.flatten(2, 3), reference(q, k[:, :, :2], v[:, :, :2]))
    blocks = xformers.BlockDiagonalMask.from_seqlens([3, 3], [5, 5])
    close(run(*(tensor.flatten(0, 1)[None] for tensor in (q, k, v)), blocks).view(q.shape), reference(q, k, v))


def test_an_unsupported_option_raises():
    q, k, v = qkv(2, 2)
    bounds = torch.tensor([0, 2])
    for named, call in {
        "return_attn_probs": lambda: flash.flash_attn_func(q, k, v, return_attn_probs=True),
        "sink": lambda: flash.flash_attn_func(q, k, v, sink=q),
        "block_table": lambda: flash.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 2, 2, block_table=q),
        "with_kvcache": lambda: flash.flash_attn_with_kvcache(q, k, v),
        "AttentionBias": lambda: xformers.memory_efficient_attention(q, k, v, xformers.AttentionBias()),
    }.items():
        with pytest.raises(spanwise.SpanwiseError, match=named):
            call()


@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0}, {"window_size": (9000, 0)}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_grows_linearly(options, dtype):
    def peak(length):
        with spanwise.simulate("T4") as rig:
            heads = torch.ones(1, length, 1, 8, dtype=dtype, device="cuda")
            flash.flash_attn_func(heads, heads, heads, **options)
            return rig.peak_memory[0]

    assert peak(2048) <= 4.5 * peak(512)


def test_the_simulated_package_fails_below_ampere_until_it_is_routed():
    with spanwise.simulate("A100,T4", flash_attn=True) as rig:
        import flash_attn

        heads = [torch.ones(1, 2, 1, 8, dtype=torch.float16, device=gpu) for gpu in (0, 1)]
        with pytest.raises(RuntimeError, match="FlashAttention only supports Ampere GPUs or newer"):
            flash_attn.flash_attn_func(*[heads[1]] * 3)
        with routed_kernels():
            assert all(flash_attn.flash_attn_func(q, q, q).eq(1).all() for q in heads)
        assert rig.flash_calls == {0: 1}


def test_a_package_that_fails_to_import_gets_the_stand_in(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('flash_attn_2_cuda.so: undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with routed_kernels():
        from flash_attn.flash_attn_interface import flash_attn_func

        torch.testing.assert_close(flash_attn_func(*qkv(2, 2)), reference(*qkv(2, 2)))
