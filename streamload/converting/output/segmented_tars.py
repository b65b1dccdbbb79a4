"""Tars in which a recording is stored once, and its segments are stretches of it.

To a reader of WebDataset tars, the recording is one sample, and its JSON lists the segments. What a
segment has of its own, such as features, follows as a sample under the segment's id.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.converting.samples.whole_recording import SharedMember
from streamload.corpora.tars.stretches import StoredStretch, Stretches
from streamload.shards.format.fields import AUDIO
from streamload.shards.format.index import Payload
from streamload.shards.format.seek_tables import add_table
from streamload.shards.writer import Encoded, TarWriter, safe_key


class RecordingWriter(TarWriter):
    def add_all(self, samples: Sequence[Encoded]) -> None:
        """Segments of one recording hold the very same `SharedMember`."""
        segments: dict[int, list[Encoded]] = defaultdict(list)
        for sample in samples:
            for member in _shared(sample).values():
                segments[id(member)].append(sample)
        stored: dict[int, Payload] = {}
        for sample in samples:
            payloads, own = dict(sample.entry.payloads), dict(sample.members)
            for name, member in _shared(sample).items():
                if id(member) not in stored:
                    stored[id(member)] = self._add_recording(name, member, segments[id(member)])
                whole, stretch = stored[id(member)], payloads[name]
                payloads[name] = replace(whole, start=stretch.start, frames=stretch.frames)
                del own[name]
            entry = sample.entry._replace(payloads=payloads)
            self.add_unless_empty(sample._replace(members=own, entry=entry))

    def _add_recording(self, name: str, member: SharedMember, segments: list[Encoded]) -> Payload:
        key, data = safe_key(f"{segments[0].id}-whole-{name}"), member.data
        offset = self._member(f"{key}.{member.suffix}", data)
        payloads = [segment.entry.payloads[name] for segment in segments]
        listing = Stretches(
            [
                StoredStretch(payload.start, payload.frames, msgspec.Raw(segment.label.strip()))
                for segment, payload in zip(segments, payloads)
            ],
            audio_only=all(segment.members.keys() == {AUDIO} for segment in segments),
        )
        self._member(f"{key}.json", msgspec.json.encode(listing))
        whole = replace(payloads[0], offset=offset, size=len(data), crc=crc32(data))
        add_table(self.seek_tables, data, whole, is_stretch=True)
        return whole


def _shared(sample: Encoded) -> dict[str, SharedMember]:
    members = sample.members.items()
    return {name: member for name, member in members if isinstance(member, SharedMember)}
