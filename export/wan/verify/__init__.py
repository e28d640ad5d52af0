"""Holds a Wan bundle to diffusers and transformers."""
