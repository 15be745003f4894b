"""The results directory: its format, its writer and its reader."""
