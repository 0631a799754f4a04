"""An earlier import path. `opgraft.moved` says where its names are."""

from opgraft.moved import earlier_names

__getattr__ = earlier_names(__name__)
