"""Minimal patches for misleading training crashes, each with its proof."""

__version__ = "0.1.0"
