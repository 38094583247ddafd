"""Adds and removes your own passes over the captured graph."""

from ...._frontend.extensions import _aten_lowering_pass, _remove_lowering_pass

__all__ = ["_aten_lowering_pass", "_remove_lowering_pass"]
