"""Turns data files into packed micro-batches.

The data goes through the folders in this order, and each imports only those before it: `modalities`, `readers`,
`sources`, `records`, `chat`, `index`, then `corpus.py`, `held_out.py` and `batching`.
"""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so that settings import no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
