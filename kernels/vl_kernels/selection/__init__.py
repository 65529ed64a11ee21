"""Chooses a kernel for each operation. `table.py` declares the operations, and `runner.py` chooses."""
