"""Long recordings whose segments are given by subtitles, TextGrids or CTM files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from streamload.corpora.annotations.cues import Cue, joined, subtitle_cues, textgrid_cues
from streamload.corpora.annotations.pairing import Pairing, audio_folder, recording_of, stem_of
from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.disk_table import DiskTable
from streamload.corpora.parsing.paths import files_with_suffix
from streamload.corpora.parsing.recording_finder import RecordingFinder
from streamload.corpora.parsing.rows import segment_id, unusable
from streamload.corpora.parsing.text import check_span, lines, parse_seconds
from streamload.corpora.record import Blob, Record
from streamload.errors import CorpusError, DataError
from streamload.storage.location import Location, suffix_of

FORMAT_OF_SUFFIX = {"srt": "subtitles", "vtt": "subtitles", "textgrid": "textgrid", "ctm": "ctm"}


def read_subtitles(source: Location, options: ReadOptions) -> Iterator[Record]:
    return _read(source, options, "subtitles")


def read_textgrids(source: Location, options: ReadOptions) -> Iterator[Record]:
    if options.speaker_column not in (None, NO_COLUMN, "tier"):
        raise DataError("for TextGrids, --speaker-column takes only the word tier")
    return _read(source, options, "textgrid")


def _read(source: Location, options: ReadOptions, format: str) -> Iterator[Record]:
    """`source` is one such file, or a folder with them. Each is named after its recording."""
    audio, is_grid = Pairing(source, options), format == "textgrid"
    ending = None if is_grid else options.text_column
    for file in audio.files(lambda name: FORMAT_OF_SUFFIX.get(suffix_of(name)) == format, ending):
        try:
            if not (paths := audio.claim(recording_of(file.name, audio.by_name), file)):
                raise DataError(audio.no_audio(file.name))
            cues = textgrid_cues(file, options) if is_grid else subtitle_cues(file, options)
        except DataError as error:
            yield unusable("", str(file), error)
            continue
        if not (cues := [cue for cue in cues if cue.text]):
            options.notes.unused["recordings without segments"] += len(paths)
        for path in paths:
            yield from _segments(stem_of(path), str(file), Blob((audio.root / path).url), cues)
    if unused := len(list(audio.unclaimed())):
        options.notes.unused["recordings without segments"] += unused


def _segments(
    name: str, where: str, blob: Blob, cues: Iterable[Cue], channel: int | None = None
) -> Iterator[Record]:
    """One speaker's cues with the same times, such as the lines of one picture, are one segment."""
    texts: dict[tuple[float, float, str | None], list[str]] = defaultdict(list)
    for cue in sorted(cues, key=lambda cue: cue.start):
        texts[cue.start, cue.end, cue.speaker].append(cue.text)
    ids = set()
    for (start, end, speaker), parts in texts.items():
        id = segment_id(f"{name}-{channel}" if channel else name, start, end)
        record = Record(f"{id}/{speaker}" if id in ids else id, f"{where} at {start:g} s", (blob,))
        ids.add(id)
        record.text = " ".join(dict.fromkeys(parts))
        record.meta = {"speaker": speaker} if speaker else {}
        record.start, record.end, record.stated_duration = start, end, end - start
        record.channels = None if channel is None else (channel,)
        try:
            check_span(start, end)
        except DataError as error:
            record.problem = str(error)
        yield record


def read_ctm(source: Location, options: ReadOptions) -> Iterator[Record]:
    """Each line is `recording channel start duration word`, then `confidence type speaker`."""
    files = files_with_suffix(source, "ctm")
    table = DiskTable(
        (line.split()[0], number, f"{at} {line}")
        for at, file in enumerate(files)
        for number, line in lines(file)
        if not line.startswith((";", "#"))
    )
    recordings = RecordingFinder(audio_folder(source, options), options)
    for name in table:
        rows = [(number, value.split()) for number, value in table.get(name)]
        file, last_file = (files[int(fields[0])] for _, fields in (rows[0], rows[-1]))
        if file != last_file:
            raise CorpusError(
                f"both {file} and {last_file} have words for {name!r}; convert one of them, "
                f"or its folder, with --audio-root {audio_folder(source, options)}"
            )
        channels: dict[str, list[Cue]] = defaultdict(list)
        where = f"{file}:{rows[0][0]}"
        try:
            blob = recordings.find(name)
            for number, (_, *fields) in rows:
                where = f"{file}:{number}"
                channel, word = _word(fields)
                channels[channel].append(word)
            numbers = _channel_numbers(list(channels))
        except DataError as error:
            yield unusable(name, where, error)
            continue
        for words, channel_number in zip(channels.values(), numbers):
            yield from _segments(name, f"{file}: {name}", blob, joined(words), channel_number)
    if unused := recordings.count_unused():
        options.notes.unused["recordings without segments"] += unused


def _word(fields: list[str]) -> tuple[str, Cue]:
    """The line's channel, and its word."""
    confidence = fields[5] if len(fields) > 5 else "NA"
    if not 5 <= len(fields) <= 8 or (confidence.isalpha() and confidence not in ("NA", "None")):
        raise DataError("a CTM line reads 'recording channel start duration word', with one word")
    start, duration = parse_seconds(fields[2], "start"), parse_seconds(fields[3], "duration")
    check_span(start, start + duration if duration else None)
    speaker = fields[7] if len(fields) == 8 and fields[7] not in ("NA", "<NA>") else None
    text = fields[4].replace("<space>", " ")  # as NeMo's aligner writes a phrase
    return fields[1].upper(), Cue(start, round(start + duration, 9), text, speaker)


def _channel_numbers(labels: list[str]) -> list[int | None]:
    """Aligners write a 0 or a 1 whatever the audio has, so alone it stands for all channels."""
    if len(labels) == 1 and labels[0] not in ("A", "B", "2"):
        return [None]
    digits = [{"A": "1", "B": "2"}.get(label, label) for label in labels]
    if not all(map(str.isdecimal, digits)):
        raise DataError(f"the channels are {', '.join(labels)}; name them A and B, or number them")
    first = 0 if "0" in labels else 1
    return [int(digit) - first for digit in digits]
