"""The errors that a script reports without a traceback."""


class InputError(Exception):
    """Bad flags, files or checkpoints. The message names the file and key; the exit status is 2."""


class TrainingError(Exception):
    """Training cannot go on, for a reason that the message gives. The exit status is 1."""


class Stopped(BaseException):
    """A signal asked the run to end, and its state has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
