"""Child processes: `child` supervises an external program, and `runner` runs Python functions.

The command line starts a runner before it imports NumPy, so no module here imports a large
library at its top level.
"""
