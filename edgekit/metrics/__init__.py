"""Running totals that compare outputs batch by batch, in constant memory."""
