"""What runs a bundle. `thor_trt.load` is the only public entry."""
