"""Runs the README's real-model commands at full size, on random weights from a stand-in Hub."""
