"""Puts torch's and Pyro's stacks back after an error, above all after Ctrl-C.

Ctrl-C can strike inside any ``__enter__`` or ``__exit__``, so no ``with`` block is safe by itself.
The public alternative is to hold the signal back, which makes a long step uninterruptible.
"""

import contextlib
import inspect
import sys
import threading
import traceback
from typing import Any

import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from torch.utils import _python_dispatch, checkpoint


class _OpenScopes(threading.local):
    """Each thread's open scopes, the outermost first."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_open = _OpenScopes()


class Scope:
    """A context that :class:`Restoring` closes if Ctrl-C has kept it from closing itself.

    A subclass defines :meth:`begin` and :meth:`end`. Its ``end`` must be safe to run twice, and
    after a ``begin`` that got only half way.
    """

    def begin(self) -> None:
        """Make the change."""

    def end(self) -> None:
        """Take it back."""

    def __enter__(self) -> Any:
        _open.scopes.append(self)
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()
        _open.scopes.remove(self)

    @classmethod
    def innermost(cls) -> Any:
        """This thread's innermost open scope of this class, or None."""
        return next((scope for scope in reversed(_open.scopes) if isinstance(scope, cls)), None)


class RestoringSavedTensorHooks(Scope):
    """Drops the hooks that an interrupted checkpoint leaves on, which would break all gradients.

    Torch does not tell how many hooks are on, so this adds one as a mark, and pops down to it.

    Put it outside the :class:`Restoring` around the checkpoint. That one closes the checkpoint's
    half-finished generators, which then pop their own hooks. If this had popped those first, they
    would pop a second time, and take the user's hooks. It is no part of :class:`Restoring` because
    the mark is itself a hook: autograd would call Python for each tensor that any step saves, and
    ``torch.func.grad`` refuses to run under hooks.
    """

    _is_marked = False
    _has_packed = False

    def begin(self) -> None:
        """Add the mark. Without gradients a checkpoint has no hooks."""
        if torch.is_grad_enabled():
            self._is_marked = True
            torch._C._autograd._push_saved_tensors_default_hooks(self._pack, lambda saved: saved)

    def end(self) -> None:
        """Pop the mark, and all above it."""
        with contextlib.suppress(RuntimeError):  # torch refused the mark
            while self._is_marked:
                self._has_packed = False
                torch.zeros((), requires_grad=True).exp()  # calls the topmost hook
                self._is_marked = not self._has_packed
                torch._C._autograd._pop_saved_tensors_default_hooks()

    def _pack(self, saved: torch.Tensor) -> torch.Tensor:
        self._has_packed = True
        return saved.detach()


class Restoring:
    """After any exception in its block, the thread's state is as it was before the block.

    That covers Pyro's handlers and plates, torch's function and dispatch modes, the grad mode, and
    each open :class:`Scope`. If Ctrl-C has led to another error, the interrupt is raised in its
    place.
    """

    def __enter__(self) -> None:
        #: The exception that the caller was handling already, if any.
        self._handled = sys.exc_info()[1]
        self._handlers, self._dims = list(_PYRO_STACK), list(_DIM_ALLOCATOR._stack)
        self._scopes, self._grad = len(_open.scopes), torch.is_grad_enabled()
        self._function_modes = torch._C._len_torch_function_stack()
        self._dispatch_modes = torch._C._len_torch_dispatch_stack()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is None:
            return
        interrupt = self._interrupt_behind(error)
        _finish_generators(interrupt or error)
        self._restore()
        if interrupt is not None and interrupt is not error:
            raise interrupt from None  # some __exit__ tripped over the disorder, and hid it

    def _interrupt_behind(self, error: BaseException) -> KeyboardInterrupt | None:
        """The Ctrl-C in this block that is the error, or during whose handling that was raised."""
        cause: BaseException | None = error
        while isinstance(cause, Exception) and cause is not self._handled:
            cause = cause.__context__
        return (
            cause if isinstance(cause, KeyboardInterrupt) and cause is not self._handled else None
        )

    def _restore(self) -> None:
        while len(_open.scopes) > self._scopes:
            _open.scopes.pop().end()
        while torch._C._len_torch_function_stack() > self._function_modes:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
            torch._C._pop_torch_dispatch_stack(None)
        if not self._dispatch_modes:  # torch also notes in globals that some mode is on
            flags = [n for n, v in vars(_python_dispatch).items() if v is True and "_is_in_" in n]
            vars(_python_dispatch).update(dict.fromkeys(flags, False))
        _PYRO_STACK[:], _DIM_ALLOCATOR._stack[:] = self._handlers, self._dims
        torch.set_grad_enabled(self._grad)


def _finish_generators(error: BaseException) -> None:
    """Close the contexts that the error has left half way through their generators.

    They would otherwise clean up whenever they are collected, in the middle of other work.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename in (contextlib.__file__, checkpoint.__file__):
            for value in frame.f_locals.values():
                if inspect.isgenerator(generator := getattr(value, "gen", value)):
                    # Its clean-up may trip over the disorder in any way. The caller puts the
                    # stacks in order next, and the first error is the one to show.
                    with contextlib.suppress(Exception):
                        generator.close()
