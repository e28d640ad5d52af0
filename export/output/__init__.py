"""Writing a bundle: its folder, its weights and its manifest."""
