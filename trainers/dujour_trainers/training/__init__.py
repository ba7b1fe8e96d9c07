"""The training loop, with its losses, optimizers, schedule and checkpoints."""
