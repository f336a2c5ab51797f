"""Other libraries' optimizers, and how each maps to one of ours. It imports none of them."""
