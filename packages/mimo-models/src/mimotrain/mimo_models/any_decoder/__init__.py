"""`architecture: transformers`: any causal decoder, run as transformers' own module.

`family.py` is what the rest of the package sees. It and `config.py` import no torch.
"""
