import csv
import socket
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.data.text.reading import (
    Columns,
    Labelled,
    class_order,
    from_lists,
    read_dataset,
    read_labelled,
    read_texts,
)

CSV = 'text,label\n"Café, ""so"" good",1\n"two\nlines",0\n'
TSV = 'text\tlabel\n"Café, ""so"" good"\t1\n"two\nlines"\t0\n'
FIRST, SECOND = r'"Café, \"so\" good"', r'"two\nlines"'
EXPECTED = Labelled(['Café, "so" good', "two\nlines"], ["1", "0"])


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(name, content, **columns):
    return read_labelled(write(name, content), Columns(**columns))["train"]


def message(function, *arguments, **keywords):
    with pytest.raises(BadInputError) as raised:
        function(*arguments, **keywords)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        *[("a.csv", CSV.encode(each)) for each in ("utf-8-sig", "cp1252", "utf-16")],
        *[("a.csv", CSV.replace("\n", each)) for each in ("\r\n", "\r")],
        *[("a.csv", TSV.replace("\t", each)) for each in ";|\t"],
        ("a.csv", "sep=:\n" + TSV.replace("\t", ":")),
        ("a.csv", 'Reviews, "May\n\nby text,,\n' + CSV + "\n,\n , ,\n"),
        ("a.csv", ' Label ,"An\nid",TEXT,\n 1.0 ,7, "Café, ""so"" good",\n0,,"two\nlines",,,'),
        ("a.csv", 'text,label,n\n"Café, ""so"" good",1,,\n"two\nlines",0,x,\n'),
        ("a.csv", CSV.replace(",1\n", ",1\n\ufefftext,label\n")),
        ("a.csv", CSV.replace("é", "e\u0301").replace(",1", ",\uff11").replace(",0", ",0.00E+00")),
        ("a.tsv", TSV),
        ("a.txt", TSV.encode("utf-16")),
        ("a.jsonl", f'{{"text":{FIRST},"label":1}}\r\n\r\n{{"text":{SECOND},"label":"0"}}'),
        ("a.json", f'{{" Text":{FIRST},"LABEL":true}}\n{{"label":0.0,"text":{SECOND},"n":{{}}}}'),
        ("a.JSON", f'[\n{{"text":{FIRST},\n"label":1}},\n{{"text":{SECOND},"label":false}}]\n'),
    ],
)
def test_files_as_people_save_them_read_alike(name, content):
    assert read(name, content) == EXPECTED


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('"open\ta\nplain\tb\n', ['"open', "plain"]),
        ('"open\ta\nclosed"\tb\n', ['"open', 'closed"']),
        ('"So" good\ta\n"Quoted"\tb\n', ['"So" good', '"Quoted"']),
        ('"code\n\tindented"\ta\n5" wide\tb\n', ["code\n\tindented", '5" wide']),
        ("one\u2028line\ta\n42\tb\n", ["one\u2028line", "42"]),
    ],
)
def test_quotes_in_a_tsv_swallow_no_rows(rows, texts):
    assert read("a.tsv", "text\tlabel\n" + rows) == Labelled(texts, ["a", "b"])


def test_a_long_field_leaves_the_global_limit_alone():
    limit = csv.field_size_limit()
    assert read("a.csv", f"body,y\n{'x' * 200_000},a\n", text="body", label="y").texts == [
        "x" * 200_000
    ]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "a.csv holds no texts."),
        ("text,label\n,\n", "a.csv holds no texts."),
        (CSV + "good, really,1\n", "line 5: the row has 3 fields, and the header names 2."),
        ("text,label,note\na,1,\nb, c,0,\n", "line 3: the row has 4 fields"),
        (CSV + '"open,1\nnext,0\n', "line 5: a quote opens a field and does not close"),
        (CSV + '"open,1\n"next",0\n', "line 5: a quote opens a field and does not close"),
        (CSV + '"a\nb"\n', "line 5: there is no label."),
        (CSV + "a\0,1\n", "line 5 holds a NUL byte."),
        (CSV + " ,1\n", "line 5: there is no text."),
        ("text,label,Text\na,1,b\n", "line 1: the column 'text' is there twice."),
        ("text,label,;text;label\n", "line 1: the header fits both ',' and ';'"),
        ("Has, text, label\ntext,label\n", "line 1: either this or line 2 could be the header."),
        (
            "text,label\na,Pos\nb,pos\n",
            "line 3: the label 'pos' differs only in letter case from 'Pos' (a.csv, line 2).",
        ),
        (
            "Title\nreview;stars\na;1\n",
            "a.csv, line 2: no header row has a column 'text' or 'label'. Found: 'review', "
            "'stars'. Name yours with data.text_column and data.label_column.",
        ),
        ("text,labels\na,1\n", "with data.label_column. Did you mean 'labels'?"),
    ],
)
def test_a_table_that_cannot_be_read_names_its_line(content, expected):
    assert expected in message(read, "a.csv", content)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"text": "b", "label": 0', ": this is not JSON"),
        ('"b"', ": each sample must be an object"),
        ('{"text": "b"}', " lacks a column 'label'. Found: 'text'."),
        ('{"text": "b", "label": null}', ": there is no label."),
        ('{"text": "b", "label": NaN}', ": there is no label."),
        ('{"text": "b", "label": [0, 1]}', ": the label must be one string or number, not [0, 1]"),
        ('{"text": "b", "label": 0, "label": 1}', ": the column 'label' is there twice."),
        (r'{"text": "b\ud83d", "label": 0}', r": the text holds '\ud83d', a lone surrogate"),
    ],
)
@pytest.mark.parametrize("form", ["{}\n\n{}\n", "[\n{},\n{}\n]"])
def test_json_that_cannot_be_read_names_its_line(form, line, expected):
    content = form.format('{"text": "a", "label": 1}', line)
    assert message(read, "a.json", content).startswith("a.json, line 3" + expected)


def test_other_files_and_settings_are_refused():
    with zipfile.ZipFile("a.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    assert "a workbook, as CSV" in message(read_labelled, "a.xlsx", Columns())
    assert "Cannot read b.csv: No such file" in message(read_labelled, "b.csv", Columns())
    assert "both name 'text'" in message(read, "a.csv", CSV, label="Text")
    assert "line 2: the array must end" in message(read, "a.json", '[\n{"text": "a"},')


def test_class_folders():
    for name in ("train/pos/1.txt", "train/neg/2.TXT", "val/neg/3.txt", "test/4.txt"):
        write(f"d/{name}", f"\ufeff{name[-5]}\r\né\r\n")
    for name in ("unsup/5.txt", "pos/._1.txt", "__MACOSX/6.txt", "urls_pos.txt"):
        write(f"d/train/{name}", b"\0")
    train = Labelled(["2\né", "1\né"], ["neg", "pos"])
    validation = Labelled(["3\né"], ["neg"])
    assert read_labelled("d", Columns()) == {"train": train, "validation": validation}
    assert read_labelled("d/train", Columns()) == {"train": train}
    assert "needs a folder of .txt files" in message(read_labelled, "d/test", Columns())
    write("d/val/neg/7.txt", "\n")
    assert "7.txt: there is no text." in message(read_labelled, "d", Columns())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'call, text, or write\r\n\r\n"b" c\r\n'),
        ("a.txt", 'id\ttext\n1\tcall, text, or write\n2\t"b" c\n'),
        ("a.csv", 'Text\n"call, text, or write"\n\n"""b"" c"\n'),
        ("a.csv", 'text,label\n"call, text, or write",\n"""b"" c",1\n'),
        ("a.jsonl", '{"text": "call, text, or write"}\n{"text": "\\"b\\" c"}'),
    ],
)
def test_texts_without_labels(name, content):
    assert read_texts(write(name, content)) == ["call, text, or write", '"b" c']


def test_a_single_column_has_no_separator():
    assert read_texts(write("a.csv", "body\na, b; c\n"), "body") == ["a, b; c"]
    assert read_texts(write("a.tsv", 'text\n"a, b\nc\n')) == ['"a, b', "c"]


def test_lists():
    expected = Labelled(["a", "b"], ["1", "0"])
    assert from_lists(["a ", "b"], [1, "0"]) == expected
    assert from_lists(np.array(["a", "b"]), np.array([1, 0], "float32")) == expected
    assert from_lists(np.array([b"a", b"b"]), np.array([True, False])) == expected
    assert message(from_lists, ["a", "b"], [1, np.nan]).startswith("index 1: there is no label.")
    assert message(from_lists, ["a", None], [1, 0]).startswith("index 1: there is no text.")
    assert message(from_lists, ["a"], [1, 0]) == "There are 1 texts but 2 labels."
    assert message(from_lists, "ab", [1, 0]) == "The texts must be a list, not a str."


def test_class_order():
    assert class_order(["10", "2", "-1", "2"]) == ["-1", "2", "10"]
    assert class_order(["10", "2", "b", "a"]) == ["10", "2", "a", "b"]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The library, with its cache in the test's folder. Any use of the network fails the test."""
    library, calls = pytest.importorskip("datasets"), []

    def refuse(*arguments, **_):
        calls.append(arguments)
        raise OSError("No network in tests.")

    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield library
    assert calls == []


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_a_data_set_keeps_its_class_names(datasets, form, capsys):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg", "none"])
    )
    splits = {
        split: datasets.Dataset.from_dict({"text": ["a", "b"], "label": labels}, features)
        for split, labels in {"train": [1, 0], "test": [0, -1]}.items()
    }
    if form == "saved":
        datasets.DatasetDict(splits).save_to_disk("d")
    else:
        for split, data in splits.items():
            data.to_parquet(f"d/{split}.parquet")
    capsys.readouterr()

    names = ["pos", "neg", "none"]
    assert read_dataset("d", "train", Columns()) == Labelled(["a", "b"], ["neg", "pos"], names)
    assert read_dataset("d", "train[50%:]", Columns()) == Labelled(["b"], ["pos"], names)
    assert capsys.readouterr().err == ""
    assert "d, split test, row 1: there is no label" in message(
        read_dataset, "d", "test", Columns()
    )
    assert "['train', 'test']" in message(read_dataset, "d", "dev", Columns())
    assert "Found: 'text', 'label'" in message(read_dataset, "d", "train", Columns("body"))


def test_a_data_set_of_plain_files(datasets):
    write("d/README.md", "---\nconfigs:\n- {config_name: en, data_files: en.jsonl}\n---\n")
    write("d/en.jsonl", '{"Text": "a", "label": 10}\n{"Text": "b", "label": 2}\n')
    assert read_dataset("d:en", "train", Columns()) == Labelled(["a", "b"], ["10", "2"])
    assert "['en']" in message(read_dataset, "d:fr", "train", Columns())
    write("broken/train.parquet", "not parquet")
    assert "Cannot load the data set broken: " in message(
        read_dataset, "broken", "train", Columns()
    )
    assert "./e is neither a folder" in message(read_dataset, "./e", "train", Columns())


def test_without_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install 'fitrig[transfer]'" in message(read_dataset, "d", "train", Columns())
