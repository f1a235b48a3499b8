"""What a virtual GPU does with an op: check it as CUDA would, then run the CPU's kernel on the same bytes."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from spanwise.simulator import costs, memory
from spanwise.simulator.limits import not_simulated
from spanwise.simulator.memory import CPU
from spanwise.simulator.rig import Rig
from spanwise.utils.nested import SEQUENCES, leaves, map_leaves

# CUDA accepts index tensors, and a value to put, from the CPU in these.
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
SELECT_ASSERT = "Indexing.cu: indexSelectLargeIndex", "srcIndex < srcSelectDimSize"
_INDEX_ASSERT = "IndexKernel.cu: operator()", 'index >= -sizes[i] && index < sizes[i] && "index out of bounds"'
_SAMPLING_ASSERT = "TensorCompare.cu", "probability tensor contains either `inf`, `nan` or element < 0"
_OUT_OF_RANGE = re.compile(r"(?<!dimension )(?<!dim )out of (range|bounds|DATA bounds)", re.IGNORECASE)


class _Operands:
    """Converts one op's tensors to their CPU aliases, and the CPU kernel's results back to the virtual GPU."""

    def __init__(self, rig: Rig, may_be_on_host: Sequence[Any]) -> None:
        self._rig = rig
        self._may_be_on_host = may_be_on_host
        self._aliases: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.devices: list[torch.device] = []

    def to_host(self, value: torch.Tensor) -> torch.Tensor:
        is_cuda = value.is_cuda
        if not is_cuda and (value.dim() == 0 or any(value is other for other in self._may_be_on_host)):
            return value
        if (device := value.device) not in self.devices:
            self.devices.append(device)
        if not is_cuda:
            return value
        alias = memory.on_host(value)
        self._aliases.append((value, alias))
        return alias

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._aliases]

    def by_value(self, value: torch.Tensor) -> torch.Tensor:
        """A number from the host is passed to a kernel when that is launched."""
        return value if any(value is alias for _, alias in self._aliases) else value.clone()

    def to_gpu(self, index: int, value: torch.Tensor, unwritten: bool = False) -> torch.Tensor:
        if value.layout is not torch.strided:
            raise not_simulated("sparse tensors on a GPU")
        for tensor, alias in self._aliases:
            if value is alias:
                memory.follow(self._rig, tensor, alias)
                return tensor
        host = value.untyped_storage()
        for tensor, alias in self._aliases:
            if host is alias.untyped_storage():
                return memory.on_gpu(tensor.untyped_storage(), value)
        if unwritten:
            return memory.unwritten(self._rig, index, value)
        return memory.on_gpu(memory.adopt(self._rig, index, host), value)


class Execution:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    def compute(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        name = op._opname
        operands = _Operands(self.rig, may_be_on_host=args[1] if name in _INDEXING else ())
        host_args = map_leaves(args, operands.to_host, within=SEQUENCES)
        host_kwargs = {key: map_leaves(value, operands.to_host, within=SEQUENCES) for key, value in kwargs.items()}
        device = kwargs.get("device")
        if device is None:
            if len(operands.devices) > 1:
                raise _mixed_devices(name, *operands.devices)
            device = operands.devices[0]
        elif device.type == "cuda":
            host_kwargs["device"] = CPU
        if device.type != "cuda":
            return self._run(op, host_args, host_kwargs)
        index = self.rig.index(device)
        if self.rig.defers(index) and not self._must_run_now(op, index):
            return self._defer(op, index, operands, host_args, host_kwargs)
        return map_leaves(self._run(op, host_args, host_kwargs), partial(operands.to_gpu, index), within=SEQUENCES)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return op._op(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) and "from the 'CPU' backend" in str(error):
                raise not_simulated(f"{op._schema.name}, which has a kernel for CUDA but none for the CPU") from None
            self._assert_on_device(op._opname, str(error))
            raise

    def _must_run_now(self, op: Any, index: int) -> bool:
        """CUDA takes its place in the random sequence at the launch, and here that is known only by drawing."""
        draws = torch.Tag.nondeterministic_seeded in op.tags and self.rig.thread.capture is None
        if must := draws or op._opname == "resize_":
            self.rig.queues[index].drain()
        return must

    def _defer(self, op: Any, index: int, operands: _Operands, args: Any, kwargs: dict[str, Any]) -> Any:
        """Allocate an op's results, and leave the computing to a replay, or to the GPU's queue."""
        capture = self.rig.thread.capture
        args, kwargs = map_leaves((args, kwargs), operands.by_value, within=(tuple, list, dict))
        results = map_leaves(_layout_of_results(op, args, kwargs), partial(operands.to_gpu, index, unwritten=True))
        if op._opname in costs.NO_KERNEL:
            return results
        targets, is_wrong = (
            [memory.on_host(each) for each in leaves(results)],
            capture and "graph-wrong" in self.rig.faults,
        )

        def work() -> None:
            for target, result in zip(targets, leaves(self._run(op, args, kwargs)), strict=True):
                if target.data_ptr() != result.data_ptr():
                    target.copy_(result.roll(1) if is_wrong and result.is_floating_point() else result)

        for tensor in operands.tensors if capture else ():
            capture.uses(tensor)  # type: ignore[union-attr]
        self.rig.submit(index, work)
        return results

    def _assert_on_device(self, name: str, complaint: str) -> None:
        """Values that the CPU rejects with an exception trip an assertion inside a CUDA kernel."""
        if name == "multinomial" and "probability" in complaint:
            self.rig.fail_assertion(*_SAMPLING_ASSERT)
        if _OUT_OF_RANGE.search(complaint) and "selected index k" not in complaint:
            self.rig.fail_assertion(*(SELECT_ASSERT if name in ("embedding", "index_select") else _INDEX_ASSERT))


def _layout_of_results(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Results of the right shapes, with no operand changed. The operands may not have their values yet."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if written and len(written) == len(op._schema.returns) and all(each.numel() for each in leaves(written)):
        return written[0] if len(written) == 1 else tuple(written)
    if written and not op._schema.returns:
        return None
    if op._schema.name.startswith("spanwise::"):  # a real kernel would follow such an index anywhere
        return _layout_on_meta(getattr(torch.ops.spanwise, op._opname), args, kwargs)
    try:
        return op._op(*args, **kwargs)
    except (IndexError, RuntimeError):  # an index or a divisor that isn't there yet
        return _layout_on_meta(op._op, args, kwargs)


def _layout_on_meta(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves((args, kwargs), lambda tensor: tensor.to("meta"))
    return map_leaves(function(*args, **kwargs), partial(torch.empty_like, device=CPU))


def _mixed_devices(name: str, first: torch.device, second: torch.device, *_: torch.device) -> RuntimeError:
    if name in ("index", "_unsafe_index"):
        return RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({first})")
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
    )
