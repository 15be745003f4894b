"""The options of `room`, and the grid of cells and transitions that they describe."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from rlwire.glue.arrays import Floats, Ints
from rlwire.glue.options import Options

MAX_CELLS = 250_000
MAX_WALLS = 1_000

Length = Annotated[float, Field(ge=1e-6, le=1e6)]
Coordinate = Annotated[float, Field(ge=0, le=1e6)]
Point = tuple[Coordinate, Coordinate]
Wall = tuple[Coordinate, Coordinate, Coordinate, Coordinate]


class RoomOptions(Options):
    """The options of `room`."""

    width: Length = Field(10.0, description="The room's extent along x.")
    height: Length = Field(6.0, description="The room's extent along y.")
    move: Length = Field(0.5, description="The length of a move, which is also the cell size.")
    walls: tuple[Wall, ...] | None = Field(
        None,
        max_length=MAX_WALLS,
        description="Thin walls, each [x1, y1, x2, y2] and parallel to an axis. "
        "By default one extends from the middle of the left edge across four fifths of the width.",
    )
    start: Point | None = Field(None, description="[x, y]. By default the lower left corner.")
    goal: Point | None = Field(None, description="[x, y]. By default the upper left corner.")
    step_reward: float = Field(-1.0, description="The reward of a step.")
    goal_reward: float | None = Field(
        None, description="The reward of the step that reaches the goal. By default step_reward."
    )
    discount: float = Field(1.0, ge=0, le=1, description="The task's discount.")

    @model_validator(mode="after")
    def _check_floor_plan(self) -> Self:
        build_floor_plan(self)
        return self


class FloorPlan(NamedTuple):
    """The cells that are reachable from the start, in row-major order from the lower left."""

    centers: Floats  # (cells, 2)
    successors: Ints  # (cells, actions)
    start_cell: int
    goal_cell: int
    walls: tuple[Wall, ...]


@lru_cache(maxsize=4)
def build_floor_plan(options: RoomOptions) -> FloorPlan:
    """Return the grid that `options` describe, or raise `ValueError` if it is invalid."""
    move = options.move
    column_count = round(options.width / move)
    row_count = round(options.height / move)
    size = [options.width, options.height]
    if not np.allclose([column_count * move, row_count * move], size, atol=0):
        raise ValueError(
            f"width={options.width:g} and height={options.height:g} must be integer multiples of "
            f"move={move:g}"
        )
    if column_count * row_count > MAX_CELLS:
        raise ValueError(
            f"width, height and move give {column_count * row_count:,} cells, but the limit is "
            f"{MAX_CELLS:,}"
        )

    def find_cell(point: Point, option_name: str) -> int:
        x, y = point
        if x > options.width or y > options.height:
            raise ValueError(f"{option_name}={[x, y]} is outside the room, whose size is {size}")
        column = min(int(round(x / move, 6)), column_count - 1)
        row = min(int(round(y / move, 6)), row_count - 1)
        return row * column_count + column

    start = options.start or (0, 0)
    goal = options.goal or (0, options.height)
    start_cell = find_cell(start, "start")
    goal_cell = find_cell(goal, "goal")
    if start_cell == goal_cell:
        raise ValueError(f"start={list(start)} and goal={list(goal)} are in the same cell")
    walls = options.walls
    if walls is None:
        wall_y = row_count // 2 * move
        wall_length = min(round(0.8 * column_count), column_count - 1) * move
        walls = ((0.0, wall_y, wall_length, wall_y),)
    successors = _compute_successors(column_count, row_count, walls, move)

    reachable = _find_reachable_cells(successors, start_cell)
    if goal_cell not in reachable:
        raise ValueError(f"walls make goal={list(goal)} unreachable from start={list(start)}")
    cells = np.array(sorted(reachable))
    return FloorPlan(
        centers=(np.stack([cells % column_count, cells // column_count], axis=1) + 0.5) * move,
        successors=np.searchsorted(cells, successors[cells]).astype(np.int32),
        start_cell=int(np.searchsorted(cells, start_cell)),
        goal_cell=int(np.searchsorted(cells, goal_cell)),
        walls=walls,
    )


def _find_reachable_cells(successors: Ints, start_cell: int) -> set[int]:
    """Search the grid from `start_cell`. Importing SciPy's search would slow every room's start."""
    reachable = {start_cell}
    frontier = [start_cell]
    while frontier:
        unvisited = set(successors[frontier.pop()].tolist()) - reachable
        reachable |= unvisited
        frontier += unvisited
    return reachable


def _compute_successors(
    column_count: int, row_count: int, walls: Sequence[Wall], move: float
) -> Ints:
    """Return the next cell, shaped (cells, actions). A move that touches a wall has no effect."""

    def find_blocked_cells(low: float, high: float, move_count: int) -> slice:
        """Return the cells from whose center `move_count` moves would touch [low, high]."""
        first, last = (round(value / move - 0.5, 6) for value in sorted((low, high)))
        return slice(max(math.ceil(first - move_count), 0), math.floor(last) + 1)

    can_move_right = np.ones((row_count, column_count - 1), bool)
    can_move_up = np.ones((row_count - 1, column_count), bool)
    for x1, y1, x2, y2 in walls:
        if x1 != x2 and y1 != y2:
            raise ValueError(f"walls has {[x1, y1, x2, y2]}, which is not parallel to an axis")
        can_move_right[find_blocked_cells(y1, y2, 0), find_blocked_cells(x1, x2, 1)] = False
        can_move_up[find_blocked_cells(y1, y2, 1), find_blocked_cells(x1, x2, 0)] = False
    cells = np.arange(row_count * column_count, dtype=np.int32).reshape(row_count, column_count)
    successors = np.stack([cells] * 4)
    left, right, down, up = successors
    left[:, 1:] -= can_move_right
    right[:, :-1] += can_move_right
    down[1:] -= can_move_up * column_count
    up[:-1] += can_move_up * column_count
    return successors.reshape(4, -1).T
