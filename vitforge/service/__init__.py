"""Serving a bundle: over HTTP (`online`), and as a job over many files (`offline`)."""
