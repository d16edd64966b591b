"""The implementations, and the derivative rules that they share. `operations.py` lists them."""
