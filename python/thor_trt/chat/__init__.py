"""Logits and text from a language model's bundle: NumPy code over a backend."""
