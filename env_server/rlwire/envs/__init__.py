"""The built-in environments, and the adapter for Gymnasium environments."""
