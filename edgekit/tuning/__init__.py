"""How `optimize` and `search` choose. Building and measuring files is left to the jobs."""
