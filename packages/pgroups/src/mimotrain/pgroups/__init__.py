"""Who talks to whom: rank maps, process groups, device and backend start-up."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so that settings import no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
