"""Optimizer state: how it is stored, made, checked, saved and loaded."""
