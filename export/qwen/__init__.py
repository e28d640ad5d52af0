"""Export Qwen3-Next and the text models of Qwen3.5."""
