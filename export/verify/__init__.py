"""`python -m export verify`: hold a bundle to diffusers."""

from export.verify.wan import verify

__all__ = ["verify"]
