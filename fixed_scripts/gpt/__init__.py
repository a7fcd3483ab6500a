"""The parts of `pretrain_gpt`."""
