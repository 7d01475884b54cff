"""Resumable jobs over many images, on one machine or on Ray."""
