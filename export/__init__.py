"""Turn checkpoints into ONNX bundles whose heavy regions are plugin nodes."""
