"""Changes to how transformers' `from_pretrained` reads and places weights."""

import functools
import inspect
import json
import tempfile
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import modeling_utils
from transformers.utils import logging

from spanwise.utils.scoped import patched
from spanwise.utils.versions import TRANSFORMERS_5

_LOAD_STATE_DICT = "convert_and_load_state_dict_in_model"
_LOADING_BARS = ("Loading weights", "Loading checkpoint shards")
_PACKED_BAR = "Loading packed weights"
_PROGRESS_REPORTS = 50  # for one load


def without_dispatch() -> AbstractContextManager[None]:
    """Stop before accelerate's dispatch, which would add its own hooks and move the CPU's blocks to `meta`."""
    changes: dict[str, Any] = {
        name: lambda *_, **__: None
        for name in ("accelerate_dispatch", "dispatch_model")
        if hasattr(modeling_utils, name)
    }
    if warm_up := getattr(modeling_utils, "caching_allocator_warmup", None):

        def try_to_warm_up(*args: Any, **kwargs: Any) -> None:
            with suppress(RuntimeError):  # it asks for a negative size on a GPU of under 1.2 GiB
                warm_up(*args, **kwargs)

        changes["caching_allocator_warmup"] = try_to_warm_up
    return patched(modeling_utils, **changes)


def without_mmap() -> AbstractContextManager[None]:
    """Weights that are read need no copy to be safe from changes to their file. Older releases can only map them."""
    safe_open = modeling_utils.safe_open

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | ({"backend": "pread"} if kwargs.get("backend") == "mmap" else {}))

    return patched(modeling_utils, safe_open=open_for_reading)


def skipping(
    stored_names: Container[str], is_skipped: Callable[[str], bool], shards: Container[str] = ()
) -> AbstractContextManager[None]:
    """Don't fetch these shards or read these tensors, and leave on `meta` what `is_skipped` names.

    Plain weights need no such patch, since loading one to `meta` reads nothing. A quantized one would be unpacked.
    """
    load: Any = getattr(modeling_utils, _LOAD_STATE_DICT, None)
    find_shards = modeling_utils.get_checkpoint_shard_files

    def load_the_rest(*, model: Any, state_dict: dict[str, Any], **rest: Any) -> Any:
        wanted = {name: value for name, value in state_dict.items() if name not in stored_names}
        report, *more = load(model=model, state_dict=wanted, **rest)
        report.missing_keys -= set(filter(is_skipped, report.missing_keys))
        for name, module in model.named_modules():
            if is_skipped(name):
                module._is_hf_initialized = True  # or it would be filled with random numbers
        return report, *more

    def find_the_rest(location: Any, index_file: str, **options: Any) -> Any:
        index = json.loads(Path(index_file).read_bytes())
        index["weight_map"] = {name: file for name, file in index["weight_map"].items() if file not in shards}
        with tempfile.TemporaryDirectory() as folder:
            (shorter := Path(folder, "index.json")).write_text(json.dumps(index))
            return find_shards(location, str(shorter), **options)

    changes: dict[str, Any] = {_LOAD_STATE_DICT: load_the_rest} if stored_names and load else {}
    return patched(modeling_utils, **changes | ({"get_checkpoint_shard_files": find_the_rest} if shards else {}))


def recording_keys(model_class: Any, reports: dict[Any, Any]) -> AbstractContextManager[None]:
    """Put into `reports`, for each model that is loaded, an object with its `missing_keys` and `unexpected_keys`.

    `output_loading_info` won't do: a model's own `from_pretrained` may not expect the tuple that it then gets.
    """
    load = model_class._load_pretrained_model

    @functools.wraps(load)
    def load_and_record(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(model, *args, **kwargs)
        parts = result if isinstance(result, tuple) else (result,)
        as_lists = parts[0] is model  # before transformers had a class for the report
        report = SimpleNamespace(missing_keys=parts[1], unexpected_keys=parts[2]) if as_lists else parts[0]
        reports.setdefault(model, report)  # a later call loads an adapter
        return result

    return patched(model_class, _load_pretrained_model=staticmethod(load_and_record))


@contextmanager
def reporting_progress(report: Callable[[float], None], packed: bool) -> Iterator[None]:
    """Call `report` with the share of the weights that is loaded, as the bar counts it: of the packed ones, if any."""

    def counted(bar: Any, total: int, counts: bool) -> Iterator[Any]:
        for done, item in enumerate(bar):
            if done % max(total // _PROGRESS_REPORTS, 1) == 0:
                report(counts * done / total)
            yield item

    def make_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bar = factory(*args, **kwargs)
        if (title := kwargs.get("desc")) not in (*_LOADING_BARS, _PACKED_BAR):
            return bar
        return counted(bar, len(args[0]), counts=title == _PACKED_BAR or not packed)

    with ExitStack() as stack:
        if hasattr(logging, "set_tqdm_hook"):
            stack.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(make_bar))
        else:  # transformers 4
            tqdm = logging.tqdm
            stack.enter_context(patched(logging, tqdm=lambda *args, **kwargs: make_bar(tqdm, args, kwargs)))
        yield


class Lazy:
    """Stands for a slice of a safetensors file, which transformers reads with `[...]` when its turn comes."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _mapped(files: str | list[str]) -> dict[str, Tensor]:
    contents = map(modeling_utils.load_state_dict, [files] if isinstance(files, str) else files)
    return {name: tensor for content in contents for name, tensor in content.items()}


def diverting(
    model_class: Any,
    divert: Callable[[Any, Mapping[str, Tensor]], dict[str, Callable[[], Tensor]]],
    finish: Callable[[Any, Mapping[str, Tensor]], None],
    stored: Mapping[str, Tensor] | None = None,
) -> AbstractContextManager[None]:
    """`divert` chooses which of the stored tensors, mapped from their files, transformers loads into the model.

    `finish` runs when it has done so, and before it adds an adapter. In every release, `eval()` is called just there.
    `stored` has the tensors if they are in files that transformers isn't given.
    """
    load = model_class._load_pretrained_model
    waiting = {threading.get_ident()}  # only for this thread's first call: a later one loads an adapter

    def load_the_rest(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(load).bind(*args, **kwargs)
        given, model = call.arguments, call.arguments["model"]
        if type(model) is not model_class or threading.get_ident() not in waiting:
            return load(*args, **kwargs)
        waiting.clear()
        tensors = _mapped(given.get("checkpoint_files") or given["resolved_archive_file"]) if stored is None else stored
        rest = divert(model, tensors)
        given["state_dict"] = {name: Lazy(read) if TRANSFORMERS_5 else read() for name, read in rest.items()}
        if not TRANSFORMERS_5:
            given["loaded_keys"] = list(rest)

        def finish_then_eval() -> Any:
            del model.eval
            finish(model, tensors)
            return model.eval()

        model.eval = finish_then_eval
        return load(*call.args, **call.kwargs)

    return patched(model_class, _load_pretrained_model=staticmethod(load_the_rest))
