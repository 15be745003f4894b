"""A canvas for rendering the built-in environments in their own coordinates."""

from collections.abc import Sequence

import numpy as np

from rlwire.glue.arrays import Bytes

OUTLINE_COLOR = "#333333"
AGENT_COLOR = "#0072b2"
GOAL_COLOR = "#009e73"

_MAX_DIMENSION_PIXELS = 360
_OVERSAMPLING = 2  # Pillow has no antialiasing.

Point = tuple[float, float]


class Canvas:
    """An image of the rectangle between `left`, `right`, `bottom` and `top`."""

    def __init__(self, left: float, right: float, bottom: float, top: float) -> None:
        from PIL import Image, ImageDraw  # Imported lazily, since most sessions never render.

        self._left = left
        self._top = top
        self._scale = _OVERSAMPLING * _MAX_DIMENSION_PIXELS / max(right - left, top - bottom)
        width, height = self._to_pixels((right, bottom))
        self._image = Image.new("RGB", (max(round(width), 2), max(round(height), 2)), "white")
        self._draw = ImageDraw.Draw(self._image)

    def draw_line(
        self, points: Sequence[Point], color: str = OUTLINE_COLOR, width: int = 2
    ) -> None:
        """Draw a polyline through `points`, `width` pixels wide."""
        pixels = [self._to_pixels(point) for point in points]
        self._draw.line(pixels, color, width * _OVERSAMPLING, "curve")

    def draw_circle(self, center: Point, radius: float, color: str = OUTLINE_COLOR) -> None:
        """Draw a filled circle. `radius` is in the environment's units."""
        self._draw.circle(self._to_pixels(center), radius * self._scale, color)

    def to_array(self) -> Bytes:
        """Return the RGB image, shaped (height, width, 3)."""
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _to_pixels(self, point: Point) -> Point:
        x, y = point
        return (x - self._left) * self._scale, (self._top - y) * self._scale
