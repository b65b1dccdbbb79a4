"""What a page of `show` holds, read back from its HTML."""

import base64
import io
from typing import NamedTuple

import numpy as np
import soundfile
from bs4 import BeautifulSoup
from PIL import Image


class Card(NamedTuple):
    id: str
    text: str  # all that the card says
    sounds: dict  # by the name of their track, as are the pictures
    pictures: dict  # as numbers of colours, with time first and low bins first


def _file(tag):
    return io.BytesIO(base64.b64decode(tag["src"].split(",")[1]))


def cards_of(page):
    cards = []
    for card in BeautifulSoup(page.html, "html.parser").select("article"):
        figures = {figure.bdi.text: figure for figure in card.select("figure")}
        sounds = {name: soundfile.read(_file(f.audio), dtype="float32")[0] for name, f in figures.items() if f.audio}
        pictures = {name: np.array(Image.open(_file(f.img)))[::-1].T for name, f in figures.items() if f.img}
        cards.append(Card(card.h3.text, " ".join(card.text.split()), sounds, pictures))
    return cards


def flagged(page):
    """The sorted ids that each check has found, for those that have found any."""
    found = {}
    for one in page.findings["flagged"]:
        found.setdefault(one["check"], []).append(one["id"])
    return {check: sorted(ids) for check, ids in found.items()}
