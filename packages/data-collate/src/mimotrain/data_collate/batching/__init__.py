"""Turns a step's sample ids into one rank's micro-batches: arrangement, routes, decoding, collation and loading."""
