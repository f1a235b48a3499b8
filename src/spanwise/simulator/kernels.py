"""The virtual kernel of each op, and the ops in which CUDA differs from the CPU."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from spanwise.hardware.attention import AMPERE, sdpa_scratch
from spanwise.kernels.ops import OPS
from spanwise.simulator import copies, costs, cuda_c, memory, rounding, work
from spanwise.simulator.execution import SELECT_ASSERT, Execution
from spanwise.simulator.rig import Rig
from spanwise.utils.nested import leaves
from spanwise.utils.scoped import scoped_value

if TYPE_CHECKING:
    from spanwise.simulator.interpreter import Interpreter

Kernel = Callable[..., Any]
_EVERY_CPU_KERNEL = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_INT8_PRODUCTS = {"int8_mm_dequant", "int8_scaled_mm", "int8_mixed_scaled_mm"}
_FLOAT16_MAX = torch.finfo(torch.float16).max
# The `device-assert` fault strikes a few tokens into an answer: at this many lookups in a row in one table, each of a
# few ids and of one shape, with rows too short for a prompt.
_FATAL_LOOKUP, _FEW_IDS, _SHORT_ROW = 4, 32, 8


class Kernels:
    def __init__(self, rig: Rig) -> None:
        self.rig, self._compute = rig, Execution(rig).compute
        self._lookups: defaultdict[int, list[torch.Size]] = defaultdict(list)
        self._special: dict[str, Kernel] = {
            "copy_": partial(copies.copy, rig),
            "_to_copy": partial(copies.to_copy, rig),
            "empty": self._empty,
            "set_": self._set,
            "_softmax": self._softmax,
            "_log_softmax": self._softmax,
            "_softmax_backward_data": self._softmax_backward,
            "_log_softmax_backward_data": self._softmax_backward,
            "histc": self._histogram,
            "embedding": self._embedding,
            "scaled_dot_product_attention": self._attention,
            "record_stream": lambda *_: None,
        }

    def for_op(self, qualified_name: str) -> Kernel:
        """The CUDA kernel of an op such as `aten::add.Tensor`."""
        namespace, _, rest = qualified_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "spanwise" and name in OPS and not OPS[name].is_triton:
            return partial(self._cuda_c_op, name)
        run = self._special.get(name, self._compute) if namespace == "aten" and overload != "out" else self._compute
        if namespace == "aten" and overload == "dtype" and name in _PRODUCTS:
            run = self._product
        if namespace == "bitsandbytes" and name in _INT8_PRODUCTS:
            run = self._int8_product
        if namespace == "spanwise":
            run = self._triton_op
        op, rounds = None, "card-rounding" in self.rig.faults and name in rounding.SUMMING

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal op
            op = op or getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            self.rig.check_context()
            with torch._C.DisableTorchFunction():
                costs.count(self.rig, name, args, kwargs)
                result = run(op, *args, **kwargs)
                if rounds:
                    rounding.round_as_card(self.rig, result)
                work.count(self.rig, name, op, args, kwargs, result)
                return result

        return kernel

    def _empty(self, op: Any, size: list[int], **options: Any) -> torch.Tensor:
        """Check the card's memory first: the host may have less than a request that should fail on the GPU."""
        wanted = torch.empty(size, dtype=options.get("dtype"), device="meta").nbytes
        if not self.rig.thread.capture:
            self.rig.require(self.rig.index(options["device"]), wanted)
        return self._compute(op, size, **options)

    def _set(self, op: Any, tensor: torch.Tensor, *source: Any) -> torch.Tensor:
        if not source:
            return tensor.set_(tensor.new_empty(0))  # type: ignore[call-overload]
        memory.relabel(op, tensor, *source)
        return tensor

    def _product(self, op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A matrix product with `out_dtype`, for which the CPU has no kernel."""
        *matrices, dtype = args
        return self._compute(_in_dtype(op.overloadpacket.default, dtype, dtype), *matrices, **kwargs)

    def _int8_product(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """bitsandbytes' CUDA kernel writes float16 whatever the dtype, so it overflows. It isn't made to round."""

        def overflowing(*operands: Any, **options: Any) -> Any:
            result = op._op(*operands, **options)
            output = product = result[0] if isinstance(result, tuple) else result
            if isinstance(result, tuple) and output.numel() and output.abs().max() > _FLOAT16_MAX:
                without_outliers = operands[1:5]  # those are multiplied in the model's dtype
                product = torch.ops.bitsandbytes.int8_scaled_mm(*without_outliers, dtype=torch.float32)
            output.copy_(torch.where(product.abs() > _FLOAT16_MAX, product * torch.inf, output))
            return result

        return self._compute_with(overflowing, op, *args, **kwargs)

    def _compute_with(self, function: Kernel, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._compute(_replaced(op, function), *args, **kwargs)

    def _cuda_c_op(self, name: str, *args: Any) -> Any:
        """It runs as on a card, down to the driver's calls."""
        self.rig.check_context()
        self._crash_if_asked()
        op, traffic = getattr(torch.ops.spanwise, name).default, list[int]()
        with torch._C.DisableTorchFunction(), scoped_value(cuda_c.traffic, traffic):
            result = OPS[name].launch(*args)
            if "kernel-wrong" in self.rig.faults:
                written = (each for each, kind in zip(args, op._schema.arguments, strict=False) if kind.alias_info)
                for tensor in leaves(list(written) if result is None else result):
                    self.rig.submit(tensor.get_device(), partial(_shift, memory.on_host(tensor)))
            work.count_own(self.rig, name, args, result, traffic)
        return result

    def _triton_op(self, op: Any, inputs: torch.Tensor, *args: Any) -> Any:
        """Unless the real kernel was asked for, the op's CPU version stands in. The real one takes bare pointers."""
        if self.rig.cards[inputs.get_device()].capability < AMPERE:
            raise RuntimeError("Triton supports only GPUs of compute capability 8.0 and above")
        if not all(each.is_contiguous() for each in leaves((inputs, args))):
            raise AssertionError(f"{op} was given a tensor that isn't contiguous")
        if not self.rig.config.real_kernels:
            return self._fast_kernel(op._op, op, inputs, *args)
        return self._fast_kernel(partial(self._interpreter.run, op._opname), op, inputs, *args)

    @cached_property
    def _interpreter(self) -> "Interpreter":
        from spanwise.simulator.interpreter import Interpreter  # which imports Triton

        return Interpreter(self.rig)

    def _crash_if_asked(self) -> None:
        if "kernel-crash" in self.rig.faults:
            self.rig.lose_context("an illegal memory access was encountered")

    def _fast_kernel(self, function: Kernel, op: Any, *args: Any) -> Any:
        self._crash_if_asked()
        is_wrong = "kernel-wrong" in self.rig.faults
        return self._compute_with((lambda *given: function(*given).roll(1, -1)) if is_wrong else function, op, *args)

    def _histogram(self, op: Any, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """CUDA counts integers too, which is how experts get their tokens."""
        counting = op if values.is_floating_point() else _in_dtype(op, torch.float64, values.dtype)
        return self._compute(counting, values, *args, **kwargs)

    def _softmax(self, op: Any, scores: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
        """Only CUDA's kernel converts as it goes."""
        return self._compute(op, scores.float() if half_to_float else scores, dim, False)

    def _softmax_backward(
        self, op: Any, gradient: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype
    ) -> torch.Tensor:
        return self._compute(_in_dtype(op, output.dtype, input_dtype), gradient, output, dim, output.dtype)

    def _embedding(self, op: Any, table: torch.Tensor, ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        index, rig = table.get_device(), self.rig
        warms_up = index in rig.thread.streams and not rig.thread.capture
        if "device-assert" in rig.faults and ids.numel() <= _FEW_IDS and not warms_up:
            rig.submit(index, partial(self._count_lookup, table.data_ptr(), ids.shape))
        return self._compute(op, table, ids, *args, **kwargs)

    def _count_lookup(self, table: int, shape: torch.Size) -> None:
        shapes = self._lookups[table]
        shapes.append(shape)
        is_decoding = shapes[-_FATAL_LOOKUP:] == [shape] * _FATAL_LOOKUP and shape[-1:].numel() <= _SHORT_ROW
        if is_decoding and self.rig.config.claim("device-assert"):
            self.rig.fail_assertion(*SELECT_ASSERT)

    def _attention(self, op: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run SDPA, and count the scratch memory of the kernel that this card would use."""
        with cpu_attention():
            result = self._compute(op, query, *args, **kwargs)
        index = query.get_device()
        scratch = sdpa_scratch(self.rig.cards[index].capability, query, *args, **kwargs)
        if capture := self.rig.thread.capture:
            capture.pool.allocate(scratch)
        else:
            self.rig.allocate(index, scratch)
            self.rig.free(index, scratch)
        return result


def cpu_attention() -> AbstractContextManager[Any]:
    """Lets SDPA use the CPU's kernels, of which a choice among CUDA's may leave none."""
    return nullcontext() if torch.backends.cuda.math_sdp_enabled() else sdpa_kernel(_EVERY_CPU_KERNEL)


def _shift(tensor: torch.Tensor) -> None:
    tensor.copy_(tensor.roll(1, -1))


def _in_dtype(op: Any, working: torch.dtype, final: torch.dtype) -> SimpleNamespace:
    """Stands for `op`, computed in a dtype that the CPU's kernel takes. The conversions cost the GPU nothing."""

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        return op(*(arg.to(working) if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs).to(final)

    return _replaced(op, run)


def _replaced(op: Any, function: Kernel) -> SimpleNamespace:
    return SimpleNamespace(_opname=op._opname, _schema=op._schema, tags=op.tags, _op=function)
