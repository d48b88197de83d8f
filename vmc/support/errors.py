"""What can go wrong, by who has to act."""


class InputError(ValueError):
    """Bad input, refused before anything runs. The command exits with 2."""


class RunError(RuntimeError):
    """A run that could not finish. The command exits with 1."""


class ModelWarning(UserWarning):
    """The Hamiltonian may not be the one that was meant."""


class DamagedFile(InputError):
    """A stored file that is cut short, or holds something else than it should."""


class Stopped(Exception):
    """A run that saved and stopped on request. The command exits with 75."""
