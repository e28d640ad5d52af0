"""Reads any model's checkpoint: finds its files, and decodes its tensors."""
