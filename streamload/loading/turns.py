"""Speaker turns: clipping them to a chunk, and turning them into frame targets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

Turn = tuple[float, float, str]


def clip_turns(turns: Iterable[Turn], start: float, duration: float, speed: float) -> list[Turn]:
    """Turns in a recording's time to turns in the time of a stretch of it. Repeats count once."""
    clipped = ((max(begin - start, 0.0), min(end - start, duration), who) for begin, end, who in sorted(set(turns)))
    return [(begin / speed, end / speed, who) for begin, end, who in clipped if end > begin]


def speaker_targets(
    turns: Sequence[Sequence[Turn]],
    num_frames: int,
    frame_shift: float,
    *,
    frame_length: float | None = None,
    max_speakers: int | None = None,
) -> torch.Tensor:
    """A float32 (chunks, frames, speakers) tensor from `batch["turns"]`: 1 where a turn covers the frame's centre.

    Frame i starts at `i * frame_shift` and lasts `frame_length`, by default the shift. Each chunk's speakers are
    ordered by how long they talk in it, so those beyond `max_speakers` are the ones who talk least.
    """
    centres = np.arange(num_frames) * frame_shift + (frame_length or frame_shift) / 2
    if max_speakers is None:
        max_speakers = max((len({who for _, _, who in chunk}) for chunk in turns), default=0)
    targets = np.zeros((len(turns), num_frames, max_speakers), np.float32)
    for target, chunk in zip(targets, turns):
        talk: dict[str, float] = defaultdict(float)
        for begin, end, who in chunk:
            talk[who] += end - begin
        columns = {who: at for at, who in enumerate(sorted(talk, key=lambda who: (-talk[who], who))[:max_speakers])}
        for begin, end, who in chunk:
            if who in columns:
                target[slice(*np.searchsorted(centres, (begin, end))), columns[who]] = 1
    return torch.from_numpy(targets)
