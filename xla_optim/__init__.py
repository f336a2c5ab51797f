"""Drop-in PyTorch optimizers that trace in milliseconds on XLA."""
