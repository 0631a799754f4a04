"""Moved to `opgraft.engine.plan`."""

from opgraft.engine.plan import Manifest as Manifest
from opgraft.engine.plan import manifest_path as manifest_path
from opgraft.engine.plan import parse_manifest as parse_manifest
