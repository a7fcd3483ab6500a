"""The parts of `fixed_scripts.diff_model_train`."""
