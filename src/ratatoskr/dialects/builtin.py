"""Find the dialects that are written in code: each module of this package that defines `DIALECT`."""

from importlib import import_module
from pkgutil import iter_modules

import ratatoskr.dialects
from ratatoskr.dialects.base import Dialect

_MODULES = [import_module(f"{__package__}.{found.name}") for found in iter_modules(ratatoskr.dialects.__path__)]
_FOUND = [module.DIALECT for module in _MODULES if hasattr(module, "DIALECT")]
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in sorted(_FOUND, key=lambda dialect: dialect.rank)}
GENERIC = DIALECTS["generic"]
