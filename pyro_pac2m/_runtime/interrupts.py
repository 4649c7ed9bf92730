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
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_open = _OpenScopes()


class Scope:
    """A context that :class:`Restoring` can close. ``end`` may run twice, or on half a start."""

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
    """

    _is_marked = False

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
    """After any exception in its block, the thread's state is as it was before the block."""

    def __enter__(self) -> None:
        self._handled = sys.exc_info()[1]
        self._handlers, self._dims = list(_PYRO_STACK), list(_DIM_ALLOCATOR._stack)
        self._scopes, self._grad = len(_open.scopes), torch.is_grad_enabled()
        self._function_modes = torch._C._len_torch_function_stack()
        self._dispatch_modes = torch._C._len_torch_dispatch_stack()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is None:
            return
        interrupt = error
        while interrupt not in (None, self._handled) and isinstance(interrupt, Exception):
            interrupt = interrupt.__context__  # type: ignore[assignment]
        is_interrupted = isinstance(interrupt, KeyboardInterrupt) and interrupt is not self._handled
        _finish_generators(interrupt if is_interrupted else error)
        self._restore()
        if is_interrupted and interrupt is not error:
            raise interrupt from None  # some __exit__ tripped over the disorder, and hid it

    def _restore(self) -> None:
        while len(_open.scopes) > self._scopes:
            _open.scopes.pop().end()
        while torch._C._len_torch_function_stack() > self._function_modes:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
            torch._C._pop_torch_dispatch_stack(None)
        if not self._dispatch_modes:
            flags = [n for n, v in vars(_python_dispatch).items() if v is True and "_is_in_" in n]
            vars(_python_dispatch).update(dict.fromkeys(flags, False))
        _PYRO_STACK[:], _DIM_ALLOCATOR._stack[:] = self._handlers, self._dims
        torch.set_grad_enabled(self._grad)


def _finish_generators(error: BaseException) -> None:
    """A context in a generator that was left halfway would clean up whenever it is collected."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename in (contextlib.__file__, checkpoint.__file__):
            for value in frame.f_locals.values():
                if inspect.isgenerator(generator := getattr(value, "gen", value)):
                    with contextlib.suppress(Exception):
                        generator.close()
