"""Text models, tokenizers, spelling and sentences."""
