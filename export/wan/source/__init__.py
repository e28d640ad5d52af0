"""Finding and reading a Wan checkpoint, with its base and its LoRAs."""
