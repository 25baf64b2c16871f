"""The bundled plugins. The core finds them through entry points, like third-party plugins."""
