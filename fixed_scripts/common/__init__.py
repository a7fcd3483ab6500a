"""What all the scripts share: checkpoints, signals, exits and progress."""
