"""From a float graph and unlabelled samples to a quantized graph for each format. `pipeline` has the order."""
