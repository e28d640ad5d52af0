"""Benchmarks of Qwen's layers, and of the whole model."""
