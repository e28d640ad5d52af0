"""The graph of a Wan transformer, traced from diffusers."""
