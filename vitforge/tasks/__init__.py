"""What a model's outputs mean. Each task is one file, and `table.py` lists them."""
