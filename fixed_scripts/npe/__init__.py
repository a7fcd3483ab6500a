"""The parts of `train_npe_model`."""
