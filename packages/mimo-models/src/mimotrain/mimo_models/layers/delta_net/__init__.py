"""The gated delta net: linear attention, whose heads each keep a matrix in place of past keys and values."""
