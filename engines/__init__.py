"""Build TensorRT engines from a bundle. Nothing here imports torch or diffusers."""
