"""Stray quotes in a delimited file never merge rows unnoticed."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError


@pytest.fixture
def opened(tmp_path):
    def opened(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return stoker.open(tmp_path / name, **options)

    return opened


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n", "\n  \n"])
@pytest.mark.parametrize("delimiter", ",\t;")
def test_rows_between_stray_quotes_are_refused_until_quote_is_given(opened, end, delimiter):
    text = 'text,label\nfirst,0\n"It was good,1\nok,0\nhe said",1\n'.replace("\n", end).replace(",", delimiter)
    for options in ({}, {"columns": ["label"]}, {"dtypes": {"text": "str"}}):
        with pytest.raises(DataError, match="""row 1 of .*a.csv, '"It was good.*quote=None.*quote='"'"""):
            opened(text, **options)
    assert opened(text, quote=None)[:]["label"].tolist() == [0, 1, 0, 1]
    assert opened(text, quote='"')[:]["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('id,size\n1,"big\n2,5"\n3,small\n', {}),
        ('id,ditto\n1,x\n2,"\n3,"\n', {}),
        ('q,a\nwhy,"so\nhow,thus"\nwho,me\n', {}),
        ('word\none\n"two\nthree"\nfour\n', {}),
        ('id,name,note\n1,"Li, A","tall\n2,Bo,""\n3,Cy,6"\n', {}),
        ('id,a,b\n1,"x,y\n2,p\n3,q,r"\n4,s,t\n', {"fill_rows": True}),
        ('id,a,b\n1,"x,y\n3,q,r"\n4,s,t\n5,u,v\n', {}),
        ('"name,n\nAl,1\nBo",2\nCy,3\nDi,4\n', {}),
        ('1,"a\n2,b"\n3,c\n', {"header": False}),
        ('id,text\n1,"a\nb"\n2,"c\nd"\n3,"e\n4,f\n5,g"\n', {}),
    ],
)
def test_every_kind_of_table_is_watched(opened, text, options):
    with pytest.raises(DataError, match="quote=None"):
        opened(text, **options)


def test_a_stray_pair_is_found_far_down_a_file(opened):
    rows = "1,some words\n" * 200_000
    with pytest.raises(DataError, match="row 200000 of"):
        opened(f'id,text\n{rows}2,"a\n3,b"\n{rows}')


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n1,"Hello\nworld, again"\n',
        'text,label\n"Dear Al, hi\nBo",1\n',
        'code\tlabel\n"a\tb"\t1\n"c\nd"\t0\n',
        'q,a\nx,"one\ntwo"\ny,"three\nfour"\nz,"five\nsix, seven"\n',
        'text\n"one, two\nthree"\n"four\nfive, six"\n"seven\neight"\n',
    ],
)
def test_cells_of_several_lines_need_no_option(opened, text):
    names, *rows = csv.reader(io.StringIO(text), delimiter="\t" if "\t" in text else ",")
    got = opened(text)[:]
    assert [list(map(str, row)) for row in zip(*map(got.get, names), strict=True)] == rows


@given(st.lists(st.tuples(*[st.sampled_from(["a", "b c", '"d', 'e"', '"', '"f"', '""'])] * 2), max_size=6))
def test_unquoted_rows_are_all_there_or_refused(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("stray") / "a.csv"
    path.write_text("x,id,y\n" + "".join(f"{x},{at},{y}\n" for at, (x, y) in enumerate([("a", "b"), *rows])))
    try:
        assert len(stoker.open(path, delimiter=",")) == len(rows) + 1
    except DataError as error:
        assert "quote=None" in str(error) or "cell" in str(error)
