"""Runs the function of a `ChildProcess`. It is started by path, so that the working directory stays off `sys.path`."""

import pkgutil
import sys
from contextlib import ExitStack
from pathlib import Path


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2]))  # for a parent that found Spanwise through its own sys.path
    from spanwise.simulator.config import SimulatorConfig
    from spanwise.utils.subprocesses import parent_channel

    channel = parent_channel()
    with ExitStack() as stack:
        if config := SimulatorConfig.inherited():
            from spanwise.findings import SpanwiseError
            from spanwise.simulator.session import is_running, running

            try:
                if not is_running():  # under `spanwise run`, importing torch has started it
                    stack.enter_context(running(config))
            except SpanwiseError as error:
                channel.send(error)
                return
        pkgutil.resolve_name(sys.argv[1])(channel, *channel.receive())


if __name__ == "__main__":
    main()
