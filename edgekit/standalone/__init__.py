"""The `run.py` that goes beside exported files, put together from edgekit's own source."""
