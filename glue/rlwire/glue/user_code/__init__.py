"""Loads and calls code that is named at run time: built-in parts and users' own."""
