"""Makes `import flash_attn` and `import xformers` give functions that run on every GPU."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec

from spanwise.compat.stand_ins.routing import (
    OTHER_CONTENTS,
    PACKAGES,
    ROUTERS,
    StandInModule,
    real_kernels,
    really_imports,
)
from spanwise.utils.scoped import patched


@contextmanager
def routed_kernels() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(real_kernels.clear)
        for package in PACKAGES:
            names = [name for name in OTHER_CONTENTS if name.partition(".")[0] == package]
            stack.enter_context(_route_real(names) if really_imports(package) else _provide(names))
        yield


@contextmanager
def _route_real(names: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, names)):
            routers = {name: to for name, to in ROUTERS.get(module.__name__, {}).items() if hasattr(module, name)}
            real_kernels.update({name: getattr(module, name) for name in routers})
            stack.enter_context(patched(module, **routers))
        yield


@contextmanager
def _provide(names: list[str]) -> Iterator[None]:
    before = {name: sys.modules[name] for name in names if name in sys.modules}
    for name in names:
        module = sys.modules[name] = StandInModule(name)
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        vars(module).update(OTHER_CONTENTS[name] | ROUTERS.get(name, {}), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)
