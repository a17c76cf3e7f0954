"""Errors, hardware settings and inference options."""
