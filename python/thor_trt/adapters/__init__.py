"""What the keys of LoRA files and their relatives mean. Export and the runtime share it."""
