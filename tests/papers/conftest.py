import pytest
from PIL import Image


@pytest.fixture
def parse_markdown_rows():
    """A function that returns the cells of each table row in a Markdown text."""

    def parse(text):
        return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")]

    return parse


@pytest.fixture
def count_colours():
    """A function that returns the number of distinct colours in an image file."""

    def count(path):
        with Image.open(path) as image:
            return len(image.getcolors(2**24))

    return count
