"""Export of Wan2.2's transformers, text encoder and VAE."""
