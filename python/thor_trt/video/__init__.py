"""A prompt in, a video out: NumPy code over a backend. Imports no torch."""
