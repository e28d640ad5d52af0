"""What runs a bundle. `thor_trt.load` and `thor_trt.LanguageModel` are the public entries."""
