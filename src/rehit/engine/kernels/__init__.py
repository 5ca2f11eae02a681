"""The tuned back end's compiled code. `step.py` is the place to start reading."""
