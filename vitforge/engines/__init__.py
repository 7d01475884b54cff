"""Backends: each builds an engine from a bundle, and runs it. `table.py` lists them."""
