"""Records an episode as a GIF video."""

import io
import math
from contextlib import suppress

import numpy as np
from PIL import Image

from rlwire.analysis.report.replays import EpisodeVideo
from rlwire.glue.errors import UnsupportedError
from rlwire.glue.interfaces import Agent, Environment
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import OUTCOMES
from rlwire.glue.loop.plan import Budget

_MAX_STEPS = 1_000
_MAX_FRAMES = 200
_MAX_FRAME_PIXELS = 400
_FRAME_MILLISECONDS = 40
_LAST_FRAME_MILLISECONDS = 1_000
_PALETTE_SAMPLE_STRIDE = 17


def record_video(agent: Agent, environment: Environment, max_steps: int | None) -> EpisodeVideo:
    """Record one episode. A long one keeps every second frame, or every fourth, and so on."""
    is_greedy = False
    with suppress(UnsupportedError):
        agent.set_learning(False)
        is_greedy = True
    step_limit = min(max_steps or environment.task.step_limit or math.inf, _MAX_STEPS)
    loop = EpisodeLoop(agent, environment, [0], Budget(episodes=1, max_steps=int(step_limit)))
    frames: list[Image.Image] = []
    step_index = 0
    stride = 1
    while len(loop.lanes):
        loop.step()
        if step_index % stride == 0 or not len(loop.lanes):
            if len(frames) == _MAX_FRAMES:
                frames = frames[::2]
                stride *= 2
            frames.append(Image.fromarray(environment.frame(0)))
            frames[-1].thumbnail((_MAX_FRAME_PIXELS, _MAX_FRAME_PIXELS))
        step_index += 1
    (row,) = loop.take_rows()
    steps, episode_return, outcome = row[["steps", "return", "outcome"]].item()
    return EpisodeVideo(encode_gif(frames), steps, episode_return, OUTCOMES[outcome], is_greedy)


def encode_gif(frames: list[Image.Image]) -> bytes:
    """Encode `frames` with one palette, since choosing one for each takes ten times as long."""
    # Each frame contributes other pixels to the sample, so that even a thin line keeps its colour.
    stride = min(len(frames), _PALETTE_SAMPLE_STRIDE)
    sampled_pixels = np.concatenate(
        [
            np.asarray(frame).reshape(-1, 3)[index % stride :: stride].copy()
            for index, frame in enumerate(frames)
        ]
    )
    palette = Image.fromarray(sampled_pixels[None]).quantize(method=Image.Quantize.FASTOCTREE)
    first_frame, *later_frames = (
        frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames
    )
    buffer = io.BytesIO()
    first_frame.save(
        buffer,
        "GIF",
        save_all=True,
        append_images=later_frames,
        duration=[_FRAME_MILLISECONDS] * len(later_frames) + [_LAST_FRAME_MILLISECONDS],
        loop=0,
        palette=palette.palette,
        optimize=False,
    )
    return buffer.getvalue()
