"""Masked-LM training through Trainer: its files, tokens, model, launchers and checkpoints."""
