"""Trains one model with several optimizers, each in a process of its own, and compares them."""
