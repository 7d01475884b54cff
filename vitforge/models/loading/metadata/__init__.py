"""Read the preprocessing, class names and architecture from a checkpoint's metadata."""

from vitforge.models.loading.metadata.reading import read_metadata
from vitforge.models.loading.metadata.record import Metadata

__all__ = ["Metadata", "read_metadata"]
