"""What a corpus holds once it is converted or indexed."""

import tempfile

import pytest

import streamload


def samples_of(source, write=streamload.convert, **options):
    """By id. The set goes below the working directory."""
    out = tempfile.mkdtemp(dir=".")
    write(source, out, jobs=1, **options)
    found = streamload.ShardSet(out)
    return {sample["id"]: found[sample["id"]] for sample in found}


def texts_of(source, **options):
    return {id: sample["text"] for id, sample in samples_of(source, **options).items()}


def refusal(source, **options):
    with pytest.raises(streamload.DataError) as raised:
        samples_of(source, **options)
    return str(raised.value)


def advised(message, flag):
    """The value that a message gives to a flag."""
    return message.split(f"{flag} ")[1].split()[0].rstrip(",;.")
