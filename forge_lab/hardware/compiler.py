"""Moved to hardware.device. Delete this file once nothing imports it."""

from forge_lab.hardware.device import keep_compiler_cache

__all__ = ["keep_compiler_cache"]
