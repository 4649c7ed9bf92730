"""Tells numbers that a model cannot take from every other kind of error."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

#: Torch has no class of its own for a failed validation, so only the first words tell.
_FAILED_VALIDATION = ("Expected parameter", "Expected value argument")
#: With validation off, a sampler is the first to see an invalid parameter, and says so itself.
_FAILED_SAMPLER = (
    "invalid Poisson rate",
    "normal expects",
    "Expected p_in",
    "probability tensor contains",
    "invalid multinomial distribution",
    "all elements of input should be between 0 and 1",
)
#: The settings that ``pyro.enable_validation`` changes.
_VALIDATION_SETTINGS = (
    "validate_distributions_pyro",
    "validate_distributions_torch",
    "validate_infer",
    "validate_poutine",
)


def is_invalid_here(error: BaseException) -> bool:
    """Whether the error says that the model is not defined at these values of its latents.

    That is a distribution's invalid argument, a failed factorisation, or a value that is not
    finite. Running out of memory, an index error and the user's own exceptions are none of these.
    """
    while error.__cause__ is not None:  # Pyro wraps an error to add the sites' shapes
        error = error.__cause__
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):
        return True
    if isinstance(error, ValueError):
        return str(error).startswith(_FAILED_VALIDATION)
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _FAILED_SAMPLER)


@contextmanager
def without_validation() -> Iterator[None]:
    """Turn off the validation of Pyro and of torch, and then put each back as it was.

    ``pyro.validation_enabled`` would end by giving torch's setting the value of Pyro's.
    """
    with pyro.settings.context(**dict.fromkeys(_VALIDATION_SETTINGS, False)):
        yield
