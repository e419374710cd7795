from pathlib import Path

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.data.sources.catalog import data_section


def read(raw, **keys):
    Path("a.csv").write_bytes(raw)
    return data_section({"name": "text", "path": "a.csv", **keys}).read()


def table(text):
    return f'text,label\n"{text}",pos\nA plain row that has nothing to say,neg\n'


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        ("Отличный фильм", "cp1251", "Windows-1251"),
        ("Příliš žluťoučký kůň", "cp1250", "Windows-1250"),
        ("很好的电影", "gbk", "GB18030"),
        ("良い映画", "shift_jis", "CP932"),
        ("The film was naïve, but it was worth the £5 that we paid", "cp1252", "Windows-1252"),
        *[("Très bon 良い", each, None) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
    ],
)
def test_a_file_is_read_in_its_encoding_and_a_guess_is_told(text, encoding, said, warnings_logged):
    assert read(table(text).encode(encoding)).train.x[0] == text
    line = f"a.csv is read as {said}. If that is wrong, set data.encoding."
    assert [each.endswith(line) for each in warnings_logged()] == [True] * bool(said)


def test_a_named_encoding_is_not_guessed(warnings_logged):
    assert read(table("Да").encode("koi8-r"), encoding="koi8-r").train.x[0] == "Да"
    assert read(table("é").encode("utf-8-sig"), encoding="utf-8").train.x[0] == "é"
    assert warnings_logged() == []
    with pytest.raises(BadInputError, match="not plain text in utf-8: see line 2"):
        read(table("é").encode("cp1252"), encoding="utf-8")
    with pytest.raises(ValueError, match="'hex' is not an encoding"):
        read(b"", encoding="hex")


@pytest.mark.parametrize(
    ("most", "stray", "rows", "message"),
    [
        ("utf-8", "cp1252", 1, "line 2 is UTF-8, and line 3 is not"),
        ("utf-8", "cp1252", 20_000, "line 2 is UTF-8, and line 20002 is not"),
        ("cp1252", "utf-8", 20, "line 22 is UTF-8, and line 2 is not"),
    ],
)
def test_a_stray_row_does_not_split_a_class(most, stray, rows, message):
    row = "Le café est très bon,génial\n"
    with pytest.raises(BadInputError, match=message):
        read(("text,label\n" + row * rows).encode(most) + row.encode(stray))


def test_a_folder_of_texts_gets_one_line(warnings_logged):
    for name in ("a/1.txt", "a/2.txt", "b/1.txt"):
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_bytes("Отличный фильм".encode("cp1251"))
    source = data_section({"name": "text", "path": "texts"}).read()
    assert (set(source.train.x), len(warnings_logged())) == ({"Отличный фильм"}, 1)
