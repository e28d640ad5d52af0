"""What an export writes: the manifest, the ONNX files and their weights. Imports no torch."""
