"""clefkit: from the ImageCLEFmedical Caption data folder to a scored, validated upload.

These are the command line's calls, and the base classes for a torch module of your own. The plugin
contract is `clefkit.api`, and the torch toolbox is `clefkit.nn`. Every other module is private.
"""

import lazy_loader

from clefkit.loader import watching as _watching

# From here on, so that a build knows which version of each of the user's modules has run.
_watching.start()

# The names are listed in `__init__.pyi`. Each loads on first use, so that commands start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
