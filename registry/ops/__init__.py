"""The built-in ops. Each also takes `out=` and `stream=`."""

import importlib as _importlib
import pkgutil as _pkgutil

from registry.dispatch import table as _table

for _module in _pkgutil.walk_packages(__path__, f"{__name__}."):
    _importlib.import_module(_module.name)

globals().update(_table.builtins())
__all__ = list(_table.builtins())
