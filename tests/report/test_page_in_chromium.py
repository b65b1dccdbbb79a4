import shutil

import pytest
from support.browser import chromium_tab
from support.sets import RATE, signal

import streamload

# Markup in a label would ask for a file beside the page, or add an element that the template never uses.
HOSTILE = "\"'></title></style></iframe><img src=x.png onerror=x=1><script>x=1</script><u>{{7*7}}&amp;"
LONG_WORD = "w" * 300
LOAD_ALL = """(async () => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    await Promise.all([...document.images].map(image => image.decode()));
    const seconds = [];
    for (const audio of document.querySelectorAll("audio")) {
        await audio.play();
        audio.pause();
        seconds.push(audio.duration);
    }
    return seconds;
})()"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with chromium_tab(program, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    def hostile_labels(sample):
        number = sample["id"]
        meta = {"speaker": HOSTILE + number, HOSTILE: number + HOSTILE, LONG_WORD: LONG_WORD + number}
        return {"id": HOSTILE + LONG_WORD + number, "text": HOSTILE + LONG_WORD, "meta": meta}

    folder = tmp_path_factory.mktemp("hostile")
    audio = streamload.Audio(signal("same", 0.5), rate=RATE)
    streamload.convert(({"id": str(n), "audio": audio} for n in range(3)), folder / "plain", jobs=1)
    streamload.relabel(folder / "plain", folder / '<u>"set', hostile_labels)
    return folder / '<u>"set'


def add_turns_and_segments(sample, rng):
    segment = {"id": HOSTILE, "text": HOSTILE, "start": 0, "end": 0.2}
    return sample | {"turns": [(0.1, 0.3, HOSTILE)], "segments": [segment], HOSTILE: sample["audio"]}


@pytest.mark.parametrize("kind", ["set", "dataset", "notebook"])
def test_a_page_plays_keeps_labels_as_text_and_fits_a_phone(tab, hostile, tmp_path, kind):
    if kind == "set":
        page = streamload.show(hostile, hostile)
    else:
        page = streamload.show(streamload.ShardDataset(hostile, batch_size=3, transforms=[add_turns_and_segments]))
    file = tmp_path / "page.html"
    file.write_text(f"<meta charset=utf-8>{page._repr_html_()}" if kind == "notebook" else page.html)
    tab.open(file, width=360)

    seconds = tab.run(LOAD_ALL)
    assert len(seconds) >= 6 and set(seconds) == {0.5}
    assert HOSTILE + LONG_WORD + "2" in tab.run("document.body.innerText")
    assert tab.run("document.querySelectorAll('script, u, [onerror]').length") == 0
    assert kind != "set" or HOSTILE + "0" in tab.run("[...document.querySelectorAll('[title]')].map(e => e.title)")
    requested = {event["request"]["url"] for event in tab.events("Network.requestWillBeSent")}
    assert {url for url in requested if not url.startswith("data:")} == {file.as_uri()}
    assert not tab.events("Log.entryAdded")  # as a request that the page's policy blocked would be
    widest = "Math.max(...[...document.querySelectorAll('html, .box')].map(e => e.scrollWidth - e.clientWidth))"
    assert tab.run(widest) == 0
