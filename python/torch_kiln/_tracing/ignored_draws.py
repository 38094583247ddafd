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
    thread = threading.get_ident()

    def withhold(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and is_the_models(sys._getframe(1).f_code.co_filename):
            return _Withheld(uses)
        return draw(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for path, names in _DRAWS.items():
            for name in names if (module := sys.modules.get(path)) else ():
                stack.callback(setattr, module, name, draw := getattr(module, name))
                setattr(module, name, functools.partial(withhold, draw))
        yield uses
