"""Holds a Qwen bundle to transformers."""
