"""What a job found: as data, as a table, and as a page."""
