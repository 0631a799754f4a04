"""Keeps this import path of `DeviceArray` working."""

from opgraft.runtime.device_arrays import DeviceArray

__all__ = ["DeviceArray"]
