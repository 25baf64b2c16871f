"""Models that read or write text, with their tokenizers and their inputs."""
