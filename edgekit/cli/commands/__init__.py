"""One thin layer per job. Import the job inside the function: `--help` must not load torch."""
