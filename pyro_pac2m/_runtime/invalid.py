"""Tells numbers that a model cannot take from every other kind of error."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

from pyro_pac2m._runtime.messages import calling_module

#: Torch has no class of its own for a failed validation, so only the first words tell.
_FAILED_VALIDATION = ("Expected parameter", "Expected value argument", "Uniform is not defined")
#: With validation off, a sampler is the first to see an invalid parameter, and says so itself.
_FAILED_SAMPLER = (
    "invalid Poisson rate",
    "normal expects",
    "Expected p_in",
    "probability tensor contains",
    "invalid multinomial distribution",
    "all elements of input should be between 0 and 1",
)
#: The modules of torch that validate with a plain ``if not valid.all()``, at least in torch 2.6.
_VALIDATORS = {
    f"torch.distributions.{name}"
    for name in ("distribution", "constraints", "geometric", "uniform")
}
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
    error = root_cause(error)
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):
        return True
    if isinstance(error, ValueError):
        return str(error).startswith(_FAILED_VALIDATION)
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _FAILED_SAMPLER)


def root_cause(error: BaseException) -> BaseException:
    """The error as it was first raised. Pyro wraps it to add the sites' shapes."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def is_validating() -> bool:
    """From inside a torch function mode: whether a distribution's validation is the caller."""
    return calling_module() in _VALIDATORS


@contextmanager
def without_validation() -> Iterator[None]:
    """Turn off the validation of Pyro and of torch, and then put each back as it was.

    ``pyro.validation_enabled`` would end by giving torch's setting the value of Pyro's.
    """
    with pyro.settings.context(**dict.fromkeys(_VALIDATION_SETTINGS, False)):
        yield
