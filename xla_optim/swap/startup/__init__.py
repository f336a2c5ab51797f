"""On a process's PYTHONPATH, this folder makes it swap the optimizers once it imports torch."""
