"""Checking and timing engines: the self-check, parity, its gate, and the benchmark."""
