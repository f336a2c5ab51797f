"""`xla_optim.capture`: traces forward and backward once, and then adds one lazy node for each."""
