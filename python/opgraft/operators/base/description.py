"""Moved to `record`."""

from opgraft.operators.base.record import Description as Description
