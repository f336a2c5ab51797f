"""The whole update as one cached XLA computation."""
