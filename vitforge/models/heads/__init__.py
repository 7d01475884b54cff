"""A user's own module: a backbone that runs as ours, and a head that is exported from their code.

The head is whatever the module computes after its backbone's stages.
"""
