"""Checks of the tactics and plugins on this machine's GPU. Nothing here imports torch."""
