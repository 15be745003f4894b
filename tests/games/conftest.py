from examples.conftest import get_example_address, get_example_command  # noqa: F401
