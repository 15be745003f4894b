"""`rlwire ls`."""

from pathlib import Path
from typing import Annotated

import typer


def list_results(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", show_default=False)] = Path(),
) -> None:
    """List the experiments under DIR, or the configurations of the experiment in DIR."""
    from rlwire.analysis.listing import format_listing

    print(format_listing(directory.expanduser()))
