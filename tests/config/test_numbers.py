from pathlib import Path

import numpy as np
import pytest

from paceline.config import numbers
from paceline.config.mistakes import Mistake, Mistakes, Where


def read(kind, given):
    return list(numbers.read(kind, given, Where(kind, (), Mistakes("config"))).values)


def from_text(kind, text):
    Path("list.txt").write_bytes(text.encode())
    return read(kind, "list.txt")


def test_two_numbers_are_two_indices_and_a_range_says_so():
    assert read("indices", [2, 6]) == from_text("indices", "2 6") == [2, 6]
    assert read("indices", {"start": 2, "stop": 6}) == [2, 3, 4, 5]
    assert read("indices", {"stop": 6, "step": 2}) == [0, 2, 4]


@pytest.mark.parametrize(
    "text",
    [
        "3\n10\n7\n",
        "\ufeff3\r\n10\r\n7",
        "3\r10\r7\r",
        "\n 3 \n\n10\n,,\n7\n\n",
        "3,10,7",
        "3; 10; 7;",
        "3\t10\t7",
        "3  10 7",
        "3,\n10,\n7,",
        '"index"\n"3"\n"10"\n"7"',
        "Held out, 2 May\n\nIndex\n3\n10\n7",
        "# by hand\n3  # odd\n10\n7",
        "[3, 10,\n 7]",
        "[\n  3,\n  10,\n  7\n]",
        "[ 3 10\n  7]",
        ",index\n0,3\n1,10\n2,7",
        'Note;Index\n"a;b";3\n;10\n;;\nc;7',
        "Indices, by hand\n3\n10\n7",
        "3.0\n1.000000e+01\n+7",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_indices(text):
    assert from_text("indices", text) == [3, 10, 7]


@pytest.mark.parametrize(
    "text",
    [
        "name;weight\na;0,5\nb;2\nc;1,125",
        "index;weight\r\n0;5,0E-01\r\n1;2,0\r\n2;1,125\r\n",
        "name\tweight\na\t0,5\nb\t2\nc\t1,125",
        'name,weight\na,"0,5"\nb,2\nc,"1,125"',
        'note,weight\n"two\nlines",0.5\n"#2, ""b""\n\n3",2\nc,1.125',
        '"sample\r\nname";weight\r\n"a\r\nb";0,5\r\nb;2\r\nc;1,125',
        'weight,note\n0.5,5" disk\n2,3" disk\n1.125,"a\nb"',
        '"name, first; last",weight\na,0.5\nb,2\nc,1.125',
    ],
)
def test_a_table_from_a_spreadsheet_gives_the_same_weights(text):
    assert from_text("weights", text) == [0.5, 2, 1.125]


@pytest.mark.parametrize("cell", ["1,250.5", "1.250,5", "1\xa0250,5"])
def test_a_number_with_both_a_thousands_and_a_decimal_separator_is_read(cell):
    assert from_text("weights", f"index;weight\n0.0;{cell}\n1.0;2") == [1250.5, 2]


def test_a_numpy_file_is_read():
    np.save("weights.npy", np.array([0.5, 2], dtype=np.float32))
    assert read("weights", "weights.npy") == [0.5, 2]


@pytest.mark.parametrize(
    ("kind", "text", "why"),
    [
        (
            "weights",
            "weight\n1\n\n-2\n-3",
            r"line 4 of .*list.txt is -2 \(and 1 more\); .*negative",
        ),
        ("weights", "1, 2, inf", "value 3 on line 1 of .* is inf; weights must be finite"),
        ("weights", "NaN\n1", "line 1 of .* is nan"),
        ("weights", "#DIV/0!\n1", "line 1 of .* has '#DIV/0!'"),
        ("weights", "1\n#N/A\n1", "line 2 of .* has '#N/A'"),
        ("weights", "name;weight\na;1,234\nb;2", "line 2 of .* has '1,234', which could have"),
        ("weights", "name;weight\na;0,5\nb;1.234", "line 3 of .* has '1.234', which could have"),
        ("weights", 'note,weight\n"a\nb",1\nc,-1', "line 4 of .* is -1"),
        ("weights", "index,weight\n0,1\nTotal,1", "line 3 of .* remove rows of totals"),
        ("weights", "0\n0", "every weight in .* is 0"),
        ("weights", "0,5\n1,5", "line 1 of .* is '0,5', which could be"),
        ("weights", "0,5;1,5", "has '0,5'; write each number like 0.5"),
        ("weights", "weight\nabout 1\n2", "line 2 of .* is 'about 1'"),
        ("weights", "n/a\n2", "line 1 of .* has 'n/a'"),
        ("weights", "name,weight\na,1\nb,", "line 3 of .* has ''"),
        ("weights", "name,weight\na,1\nb,0,5", "line 3 of .* has 3 cells under 2 headers"),
        ("weights", "index,weight\n1,5\n0,7", "line 2 of .* has index 1, but weights go by row"),
        ("indices", "row,sample\n0,7\n1,9", "line 2 of .* is '0,7', which could be"),
        ("indices", "7\n1,234", "line 2 of .* is '1,234', which could be"),
        ("indices", "7\n1.000", "line 2 of .* has '1.000'"),
        ("indices", "1\n2.5", "line 2 of .* is 2.5; indices must be integers"),
        ("indices", "1\n2\ntotal", "line 3 of .* has 'total'"),
        ("indices", "l2\n3", "line 1 of .* has 'l2'"),
        ("indices", "0-99", "has '0-99'"),
        ("indices", "[1 2 ... 8 9]", r"has '\.\.\.'"),
        ("indices", "True\nFalse", "has 'True'"),
        ("indices", "index\n", "contains no numbers"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_place(kind, text, why):
    with pytest.raises((Mistake, ValueError), match=why):
        from_text(kind, text)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ([1, -1], "entry 1 is -1"),
        ([1, "x"], "entry 1 is 'x'"),
        ([True, False], "entry 0 is True"),
        ([10**400], "entry 0 is inf"),
        ({"start": 5, "stop": 5}, "start < stop"),
        ({"start": 0, "stpo": 5}, "did you mean 'stop'?"),
        ("0-100", "write a range as"),
        ("gone.txt", "there is no file 'gone.txt'"),
    ],
)
def test_bad_indices_in_the_config_are_refused(given, why):
    with pytest.raises((Mistake, ValueError), match=why):
        read("indices", given)


@pytest.mark.parametrize(
    ("sampler", "key", "why"),
    [
        ("Shuffle, indices: list.txt", "indices", "line 2 of {}/list.txt is 100; the data has 100"),
        ("InOrder, indices: {stop: 101}", "indices", "the range reaches 100"),
        (
            "Weighted, weights: list.txt",
            "weights",
            "{}/list.txt has 3 values, but the data has 100",
        ),
    ],
)
def test_a_list_that_does_not_fit_the_data_is_refused(cli, project, sampler, key, why):
    Path("list.txt").write_text("5\n100\n7\n")
    mistakes = cli("plan", "job.yaml", f"plan.sampler={{_target_: paceline.{sampler}}}").mistakes
    assert why.format(project) in mistakes[f"plan.sampler.{key}"]
