"""Shows that a model ignores the numbers that it draws in Python, as layer drop does in eval."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._common.source_files import is_the_models

_DRAWS = {"random": ("random", "uniform"), "numpy.random": ("rand", "random", "uniform")}
_NEAR_THE_END = 1e-12


class _Withheld:
    """Takes the place of a number. It has no arithmetic and no order, so any use of it raises."""

    def __init__(self, uses: list[None]) -> None:
        self._uses = uses

    def _refuse(self, *_: Any) -> NoReturn:
        self._uses.append(None)  # The model may catch the error.
        raise TypeError("the model uses a number that it has drawn")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse  # type: ignore[assignment]
    __lt__ = __le__ = __gt__ = __ge__ = __float__ = __int__ = _refuse


@contextlib.contextmanager
def withholding_draws() -> Iterator[list[None]]:
    """The usual draws give the model no number. Yields a list with an item for each noted use."""
    uses: list[None] = []
    with _replacing_draws(lambda *_: _Withheld(uses)):
        yield uses


def extreme_draws(is_high: bool) -> contextlib.AbstractContextManager[None]:
    """The usual draws give a number at one end of their range, which shows a rare branch."""
    share = 1 - _NEAR_THE_END if is_high else _NEAR_THE_END

    def extreme(name: str, args: Any, drawn: Any) -> Any:
        low, high = (*args, *(0, 1)[len(args) :])[:2] if name == "uniform" else (0, 1)
        return low + (high - low) * share if isinstance(drawn, float) else drawn

    return _replacing_draws(extreme, draws=True)


@contextlib.contextmanager
def _replacing_draws(
    replace: Callable[[str, Any, Any], Any], draws: bool = False
) -> Iterator[None]:
    """`replace` takes the function's name, its arguments, and with `draws` its real result."""
    thread = threading.get_ident()

    def stand_in(name: str, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and is_the_models(sys._getframe(1).f_code.co_filename):
            return replace(name, args, draw(*args, **kwargs) if draws else None)
        return draw(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for path, names in _DRAWS.items():
            for name in names if (module := sys.modules.get(path)) else ():
                stack.callback(setattr, module, name, draw := getattr(module, name))
                setattr(module, name, functools.partial(stand_in, name, draw))
        yield
