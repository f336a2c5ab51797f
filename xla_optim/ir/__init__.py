"""Programs: the graph of a step, the passes that rewrite it, and its phases."""
