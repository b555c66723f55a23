"""Turn a graph into a file. Exporters only write: every choice of precision is already in the graph."""
