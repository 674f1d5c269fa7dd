"""The mimotrain command and its training loop."""

import lazy_loader

from mimotrain.pgroups import silence_import_warnings

silence_import_warnings()

# The names are listed in __init__.pyi and load on first use, so that configs import no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
