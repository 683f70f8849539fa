"""One validated schema, and reading it from a file."""

from unpatch.config.loading import load_config
from unpatch.config.schema import Config

__all__ = ["Config", "load_config"]
