"""Adapters for registered Gymnasium environments and for those that users write."""
