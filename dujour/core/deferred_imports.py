"""Postpones the slow imports that a library makes at start-up for features that dujour rarely uses."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class _DeferredModule(ModuleType):
    """A proxy that imports the module of its name when an attribute is read."""

    def __getattr__(self, attribute_name: str) -> Any:
        _unregister_proxy(self)
        return getattr(importlib.import_module(self.__name__), attribute_name)


def _unregister_proxy(proxy: _DeferredModule) -> None:
    if sys.modules.get(proxy.__name__) is proxy:
        sys.modules.pop(proxy.__name__, None)


@contextmanager
def defer_imports(*module_names: str) -> Iterator[None]:
    """Make each import of `module_names` in the block bind a proxy, which imports the module on first use.

    `importlib.util.LazyLoader` cannot do this, because an `import` statement loads its modules.
    """
    proxies = {name: _DeferredModule(name) for name in module_names if name not in sys.modules}
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for proxy in proxies.values():
            _unregister_proxy(proxy)
