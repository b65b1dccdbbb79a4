"""A sample's labels as the user gets them, with its speaker turns and their frame targets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from streamload.pipeline.options import Sampling
from streamload.pipeline.spec import SampleSpec
from streamload.shards.format.labels import Label, Turn
from streamload.units import MICROS


def labels_of(label: Label, planned: SampleSpec, sampling: Sampling) -> dict[str, Any]:
    meta, is_chunk = dict(label.meta), sampling.chunks is not None
    sample: dict[str, Any] = {"id": label.id, "text": label.text, "meta": meta}
    if planned.source:
        _put(meta, "source", planned.source)
    if label.turns is not None or is_chunk:
        recording, start = label.recording or label.id, label.offset + planned.start
        _put(meta, "recording", recording)
        _put(meta, "start", start)
        sample["turns"] = _clip_turns(label.turns or (), start, planned.seconds, planned.speed)
        if is_chunk:
            sample["id"] = f"{recording}@{start:.5f}"
    elif sampling.crop:
        _put(meta, "start", planned.start)
    return sample


def joined_labels(
    labels: Sequence[Label], before: Sequence[Label | None], planned: SampleSpec, sampling: Sampling
) -> dict[str, Any]:
    """Those of a row of several samples. `before` are the segments that lead up to it."""
    segments, turns = list[dict[str, Any]](), list[Turn]()
    for label, member in zip(labels, planned.members):
        own, start = labels_of(label, member, sampling), member.offset / MICROS
        turns += [(start + begin, start + end, who) for begin, end, who in own.pop("turns", ())]
        segments.append(own | {"start": start, "end": start + member.seconds / member.speed})
    meta = dict(segments[0]["meta"])
    sample = {"id": labels[0].id, "text": joined_text(labels), "meta": meta}
    if not sampling.group_by:
        _put(meta, "previous_text", joined_text(before))
    if not sampling.group_by and all(
        label.turns is not None and label.recording for label in labels
    ):
        in_recording = (turn for label in labels for turn in label.turns or ())
        turns = _clip_turns(in_recording, labels[0].offset, planned.seconds, planned.speed)
    has_turns = any(label.turns is not None for label in labels)
    return sample | {"segments": segments} | ({"turns": turns} if has_turns else {})


def joined_text(labels: Iterable[Label | None]) -> str:
    return " ".join(label.text for label in labels if label and label.text)


def _put(meta: dict[str, Any], key: str, value: Any) -> None:
    """Set a key of ours without losing the corpus's own."""
    if meta.get(key, value) != value:
        meta[f"original_{key}"] = meta[key]
    meta[key] = value


def _clip_turns(turns: Iterable[Turn], start: float, duration: float, speed: float) -> list[Turn]:
    """Turns in a recording's time to turns in the time of a stretch of it. Repeats count once."""
    clipped = (
        (max(begin - start, 0.0), min(end - start, duration), who)
        for begin, end, who in sorted(set(turns))
    )
    return [(begin / speed, end / speed, who) for begin, end, who in clipped if end > begin]


def speaker_targets(
    turns: Sequence[Sequence[Turn]],
    num_frames: int,
    frame_shift: float,
    *,
    frame_length: float | None = None,
    max_speakers: int | None = None,
) -> torch.Tensor:
    """Frame targets for diarization: a float32 tensor of (chunks, frames, speakers).

    A value is 1 where one of the speaker's turns covers the frame's centre. Each chunk's speakers
    are ordered by how long they talk in it.

    Args:
        turns: `batch["turns"]`.
        num_frames: The model's frames in a chunk.
        frame_shift: Frame i starts at `i * frame_shift` seconds.
        frame_length: Seconds that a frame lasts. The default is the shift.
        max_speakers: Leave out those who talk least. The default is the most that any chunk has.
    """
    centres = np.arange(num_frames) * frame_shift + (frame_length or frame_shift) / 2
    if max_speakers is None:
        max_speakers = max((len({who for _, _, who in chunk}) for chunk in turns), default=0)
    targets = np.zeros((len(turns), num_frames, max_speakers), np.float32)
    for target, chunk in zip(targets, turns):
        talk: dict[str, float] = defaultdict(float)
        for begin, end, who in chunk:
            talk[who] += end - begin
        columns = {
            who: at
            for at, who in enumerate(sorted(talk, key=lambda who: (-talk[who], who))[:max_speakers])
        }
        for begin, end, who in chunk:
            if who in columns:
                target[slice(*np.searchsorted(centres, (begin, end))), columns[who]] = 1
    return torch.from_numpy(targets)
