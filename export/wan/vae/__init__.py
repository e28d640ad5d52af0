"""The graphs of Wan's VAE, written node by node."""
