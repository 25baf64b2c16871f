"""A captioner that prompts a model behind an OpenAI-compatible server."""
