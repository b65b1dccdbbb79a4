"""`index`: a shard set over a corpus that stays where it lies."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from streamload.checks import check_positive
from streamload.converting.indexing.existing_tars import index_tars
from streamload.converting.indexing.refusals import refusing_what_has_no_range, with_advice
from streamload.converting.indexing.tar_sources import tars_in
from streamload.converting.output.folder import is_same_folder
from streamload.converting.output.receipts import Summary
from streamload.converting.preview import preview
from streamload.converting.run import Run
from streamload.converting.samples.prepare import Recipe
from streamload.corpora.columnar.hf_dataset import is_dataset
from streamload.corpora.formats.own_sets import is_own_set
from streamload.corpora.source import Corpus, paths_of, read_options
from streamload.errors import DataError, NoRangeError
from streamload.shards.format import manifest
from streamload.storage.location import Location, PathLike, absolute


def index(
    tars: Corpus | None = None,
    out: PathLike | None = None,
    *,
    source: Corpus | None = None,
    group_by: str | None = None,
    shard_size: float | None = None,
    shuffle: bool = True,
    seed: int = 0,
    on_error: str = "stop",
    overwrite: bool = False,
    format: str | None = None,
    audio_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    speaker_column: str | None = None,
    start_column: str | None = None,
    end_column: str | None = None,
    channel_column: str | None = None,
    time_unit: str | None = None,
    columns: str | Sequence[str] = (),
    subset: str | None = None,
    fields: Sequence[str] = (),
    audio_root: PathLike | None = None,
    rttm: PathLike | None = None,
    uem: PathLike | None = None,
    allow_shell: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    part: tuple[int, int] | None = None,
    finish: bool = False,
    scheduler: str | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> Summary:
    """Make a shard set of a corpus where it lies. No audio is copied.

    >>> index("data/train.jsonl", "sets/train")
    >>> index("hub/data/train-*.parquet", "sets/train")
    >>> index("old/train-{000..127}.tar", "sets/train")

    Each file is decoded once to check it. Arrays that are no range of a file, such as numbers in a
    manifest or Kaldi's matrices, are stored in `out`. Audio that is no range of a file is refused,
    with the `convert` command that would serve. Returns a summary, as `convert` does.

    Args:
        tars, source: Two names for the first argument: tars, or any other corpus on storage that
            `convert` takes.
        out: The folder or object-store URL for the indexes.
        group_by, shard_size, shuffle, seed: As in `convert`. Each of existing tars becomes one
            shard in its own order, unless `group_by` or `shard_size` is given.
        format, audio_column, text_column, id_column, speaker_column: As in `convert`.
        start_column, end_column, channel_column, time_unit, columns, subset: As in `convert`.
        fields, audio_root, rttm, uem, on_error, dry_run: As in `convert`.
        allow_shell: Has no effect, since no command is ever run.
        overwrite: Replace the set of indexes that `out` holds, and read every file again.
        jobs, part, finish, scheduler, storage_options, progress: As in `convert`.
    """
    if source is None:
        source, tars = tars, None
    if source is None or out is None or tars is not None:
        raise TypeError("index takes one corpus and the folder for its set: index(source, out)")
    source = _listed_if_paths(source)
    arguments = dict(locals())
    check_positive(shard_size=shard_size)
    paths = paths_of(source)
    # Readers let commands pass, so that they are refused with the advice that fits.
    options = read_options(arguments | {"allow_shell": bool(paths)}, in_place=True)
    run = Run.of(arguments, options)
    try:
        found = tars_in(paths, options, run.out)
        if found and not (group_by or shard_size or dry_run):
            return index_tars(found, run)
        named = run.out.at(absolute(paths[0])) if len(paths) == 1 else None
        if named and not dry_run:
            _check_is_another_folder(named, run.out)
        if found and (dry_run or not (named and is_own_set(named))):
            options = dataclasses.replace(options, format="tar")
        records = run.read(source, options)
        records = refusing_what_has_no_range(records, options.notes, run.out.remote)
        if dry_run:
            return preview(records, options.notes)
        recipe = Recipe(
            seed=int(seed) if shuffle else None,
            whole_recordings=True,
            group_by=group_by,
            in_place=True,
        )
        return run.write_records(records, recipe, shard_size)
    except NoRangeError as error:
        raise with_advice(error, paths, arguments) from None


def _listed_if_paths(source: Corpus) -> Corpus:
    """Tars may come from any iterable, such as `Path.glob`. Samples are left to be read lazily."""
    if isinstance(source, Sequence | os.PathLike) or is_dataset(source):
        return source
    items: Iterable[Any] = iter(source)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    return list(items) if first and isinstance(first[0], str | os.PathLike) else items


def _check_is_another_folder(source: Location, out: Location) -> None:
    folder = source.parent if source.name == manifest.NAME else source
    if is_same_folder(folder, out) and is_own_set(source):
        raise DataError(f"{out} is the set being read; write the new indexes to another folder")
    if is_same_folder(source, out):
        raise DataError(
            f"a set in {out} would hide the corpus there from later runs; choose another folder, "
            f"such as {out / 'index'}"
        )
