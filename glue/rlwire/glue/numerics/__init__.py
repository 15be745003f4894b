"""Support for numerical code: kernel compilation, per-lane arrays, random numbers and BLAS."""
