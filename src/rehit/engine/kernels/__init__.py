"""The numba back end's compiled code. Start reading at `step.py`."""
