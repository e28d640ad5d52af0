"""Export of Wan2.2's transformers."""
