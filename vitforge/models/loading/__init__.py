"""From a checkpoint or live module of any library to one of our models."""
