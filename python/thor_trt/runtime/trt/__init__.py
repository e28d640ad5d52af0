"""The backend `tensorrt`, and what it shares with `engines build`. Imports no torch."""
