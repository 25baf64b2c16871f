"""Torch tools for plugins. Import all but its base classes inside methods, as they load torch."""

import lazy_loader

# The names are listed in `__init__.pyi`. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
