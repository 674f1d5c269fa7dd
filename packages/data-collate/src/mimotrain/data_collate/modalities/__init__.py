"""The kinds of media, one file each: how an item is marked in text, measured from its header, and decoded.

To add one, subclass `base.Modality` and list it in `registry.MODALITIES`.
"""
