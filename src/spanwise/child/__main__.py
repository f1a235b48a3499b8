"""Runs the function of a `ChildProcess`, or a fork server whose children do.

It is started by path, so that the working directory stays off `sys.path`.
"""

import gc
import inspect
import os
import pkgutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2]))  # for a parent that found Spanwise through its own sys.path
    from spanwise.findings import SpanwiseError
    from spanwise.simulator.config import SimulatorConfig
    from spanwise.utils import fork_server, memo
    from spanwise.utils.subprocesses import die_with_parent, parent_channel

    gc.disable()  # collecting among the million objects that the imports make would take a seventh of their time
    # PyTorch then asks for huge pages for large tensors. Faults in a fresh KV cache would slow the CPU's steps.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    die_with_parent()
    memo.software()
    name, *modules = sys.argv[1:]
    channel, rig, refusal = None if name == fork_server.FLAG else parent_channel(), None, None
    with ExitStack() as stack:
        if config := SimulatorConfig.inherited():
            from spanwise.simulator.session import is_running, running

            memo.set_apart(repr(replace(config, scratch="")))
            try:
                if not is_running():  # under `spanwise run`, importing torch has started it
                    rig = stack.enter_context(running(config))
            except SpanwiseError as error:
                refusal = error
        if channel is None:
            from spanwise.child.forking import fork_on_request, preload

            preload(modules)
            name, channel = fork_on_request(), parent_channel()
        if refusal:
            channel.send(refusal)
            return
        function = pkgutil.resolve_name(name)
        gc.freeze()
        gc.enable()
        if rig and "meter" in inspect.signature(function).parameters:  # it counts what the GPUs are asked to do
            function = partial(function, meter=lambda: (rig.launches, rig.syncs))
        function(channel, *channel.receive())


if __name__ == "__main__":
    main()
