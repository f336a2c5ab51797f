"""The private API of torch and torch_xla, and the differences between their releases."""
