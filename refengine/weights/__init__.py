"""Model files: reading and writing GGUF, and converting from Hugging Face."""
