import gzip
import json
import re
import shlex

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.data.readers.released import CLEAN, GERMAN, SAVED, written
from tests.harness import PLAIN, Run
from trainkeel import UsageError

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

from trainkeel.data.readers import sheet  # noqa: E402
from trainkeel.data.readers.table import table  # noqa: E402

INPUTS = [[1.5, 1250.5], [-0.25, 980], [4, 0.001], [2, 7]]
ROWS = CLEAN.partition("\n")[2]


def raw(path, **more):
    data = table(path, eval_fraction=0, normalize=False, **more)
    return data.train.arrays["inputs"], [data.class_names[i] for i in data.train.arrays["label"]]


FORMATS = {
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.jsonl": "".join(
        json.dumps({"x": x, "y": y, "label": label}) + "\n"
        for (x, y), label in zip(INPUTS, ["setosa", "café"] * 2, strict=True)
    ),
    "spaces.txt": "x y label\n" + ROWS.replace(",", " "),
    "aligned.txt": "x y label\n"
    + "".join(f"  {line}\n" for line in ROWS.split()).replace(",", "   "),
    "savetxt.csv": "# " + CLEAN,
    "savetxt.txt": "# x y label\n" + ROWS.replace(",", " "),
    "r.tsv": '"x"\t"y"\t"label"\n'
    + "".join(f'"{i}",{line}\n' for i, line in enumerate(ROWS.split())).replace(",", "\t"),
}


@pytest.mark.parametrize("form", SAVED | FORMATS)
def test_a_file_as_people_save_it_gives_the_same_result(form, tmp_path):
    inputs, labels = raw(written(tmp_path, (SAVED | FORMATS)[form], form))
    assert (inputs == np.float32(INPUTS)).all() and labels == ["setosa", "café"] * 2


def test_a_folder_has_shards_and_sets(tmp_path):
    for name, lines in {"train-0": [0, 1, 2], "train-1": [0, 3, 4], "test-0": [0, 2]}.items():
        written(tmp_path, "\n".join(np.array(CLEAN.splitlines())[lines]), f"d/{name}.csv")
    data = table(str(tmp_path / "d"), normalize=False)
    assert (data.train.arrays["inputs"] == np.float32(INPUTS)).all() and len(data.eval) == 1
    assert data.train.origin(3) == f"{tmp_path}/d/train-1.csv, row 3"
    written(tmp_path, "label,mass,petal length\ncafé,?,1\n", "d/train-2.csv")
    with pytest.raises(UsageError, match=r"train-2\.csv, row 2, column 'mass'"):
        table(str(tmp_path / "d"))


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (ROWS, {"label": 2}),
        (ROWS, {"label": -1}),
        ("# Made by hand\n" + GERMAN.partition("\n")[2], {"label": 2}),
        (ROWS.replace(",", " "), {"label": 2}),
        (CLEAN, {"label": 2}),
        ("1,2,3\n" + ROWS, {"label": 3, "header": True}),
        (
            "".join(f"{n},{line}\n" for n, line in zip("abcd", ROWS.split(), strict=True)),
            {"label": 3, "header": False, "ignore": [0]},
        ),
    ],
)
def test_with_or_without_a_header_no_row_is_lost(content, keys, tmp_path):
    inputs, labels = raw(written(tmp_path, content), **keys)
    assert (inputs == np.float32(INPUTS)).all() and labels == ["setosa", "café"] * 2


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (ROWS, "setosa", r"a header\?.*data\.header"),
        (ROWS, "café", r"data\.header"),
        (ROWS, "label", r"no column 'label'.*data\.header"),
        ("0.5,7,0\n0.6,8,1\n", 7, r"no column '7'.*data\.header"),
        ("400,410,label\n" + ROWS, 2, r"a header\?.*data\.header"),
        (ROWS.replace("1.5", "#DIV/0!"), 2, r"a header\?.*data\.header"),
        (CLEAN, "café", "no column 'café'.*label, mass, petal length"),
    ],
)
def test_a_label_is_not_sought_among_the_values(content, label, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        raw(written(tmp_path, content), label=label)


def test_parquet_gives_the_same_as_csv(tmp_path):
    columns = {
        "petal length": [row[0] for row in INPUTS],
        "mass": [str(row[1]) for row in INPUTS],
        "label": pa.array(["setosa", "café"] * 2).dictionary_encode(),
        "__index_level_0__": range(4),
    }
    pq.write_table(pa.table(columns), path := str(tmp_path / "a.pq"), row_group_size=3)
    clean = table(written(tmp_path, CLEAN), eval_fraction=0)
    assert table(path, eval_fraction=0).train.fingerprint() == clean.train.fingerprint()
    for mass, message in [
        ([1, None, 2, 3], "row 2, column 'mass'"),
        ([[1], [1, 2]] * 2, "one value a cell"),
    ]:
        pq.write_table(pa.table(columns | {"mass": mass}), path)
        with pytest.raises(UsageError, match=message):
            table(path)
    pq.write_table(pa.table({"v": INPUTS, "w": INPUTS, "label": columns["label"]}), path)
    assert (raw(path, ignore="w")[0] == np.float32(INPUTS)).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("980", ""), "row 5, column 'mass': the cell is empty"),
        (CLEAN.replace("980", "n/a"), "row 3, column 'mass'.*missing=drop.*missing=fill"),
        (CLEAN.replace("980", "1e99"), "row 3, column 'mass': .*99.* isn't"),
        (CLEAN.replace("980", "9 80"), "row 3, column 'mass': '9 80' isn't"),
        (CLEAN.replace("7,café", "7"), "row 5, column 'label': the cell is empty"),
        (CLEAN.replace("7,café", "7,Café"), "row 5, column 'label'.*data.ignore_case"),
        ("x,label\n1,0\n2,NA\n3,1\n", "row 3, column 'label': 'NA' stands for no label"),
        (CLEAN.replace("980", "980,5"), "row 3, has 4 cells"),
        (CLEAN.replace("980,", '980,"'), "row 3.*quote"),
        ("x,label\n" + '1,"a\n' + "2,b\n" * 3, "row 2.*quote"),
        ('x,label,note\n1,a,ok\n2,b,"big\n3,a,ok\n4,b,ok\n\n', "row 3.*quote"),
        ('x,label,note\n1,a,"big\n2,b\n3,a,"ok"\n', "row 2.*quote"),
        ('x,label,note\n1,a,"big\n\n2,b,ok\n3,a,5"\n', "row 2.*quote"),
        ('x,note,label\n1,"big,a\n2,ok,b\n3,"ok",a\n', "row 2.*quote"),
        ('x,label\n1,a\n2,"cut sh', "row 3.*quote"),
        ("x,label\n1,042\n2,42\n", "row 3, column 'label': is '42' the same class as '042'"),
        ('x,label\n1,1\n2,"1,000"\n', "row 3, column 'label': is '1,000' the same class as '1'"),
        ("x,label\n1,0\n2,null\n3,1\n", "row 3, column 'label': 'null' stands for no label"),
        (GERMAN.replace("980", "9.8"), "row 3, column 'mass' has '9.8'.*one decimal mark"),
        ("x;label\n5;a\n1,234;b\n", "row 3, column 'x'.*data.decimal"),
        (CLEAN.replace("label", "lable"), "Did you mean lable"),
        (CLEAN.replace("petal length", "mass"), "two columns named 'mass'"),
        (CLEAN.replace("mass", ""), "row 2, has a value in column 2"),
        ("x,label\n" + "".join(f"1,{i}.5\n" for i in range(30)), "hardly classes"),
        (CLEAN.replace("980", "about 980"), "row 3, column 'mass'.*data.categorical"),
        ("x,label\n5 kg,a\n6 kg,b\n5 kg,a\n", "row 2, column 'x': '5 kg' isn't"),
        ("day,label\n01/02/2024,a\n03/02/2024,b\n", "column 'day', has dates"),
        ("day,label\n1 May 2024,a\n2 May 2024,b\n", "column 'day', has dates"),
        ("who,label\n" + "".join(f"n{i}x,a\n" for i in range(30)), "'who' has 30 .*data.ignore"),
        ("x,label\n", "no rows"),
        ("", "is empty"),
        (b"PK\3\4", "Save the table as CSV"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(content, message, tmp_path):
    with pytest.raises(UsageError, match=rf"a\.csv.*{message}"):
        raw(written(tmp_path, content))


def test_the_keys_that_messages_name_settle_the_doubt(tmp_path):
    path = written(tmp_path, "Name;x;label\nAl;1,234;Cat\nBo;5;cat\n")
    inputs, labels = raw(path, ignore=["name"], decimal="point", ignore_case=True)
    assert (inputs.ravel().tolist(), labels) == ([1234, 5], ["cat", "cat"])
    inputs, labels = raw(path, ignore="name", decimal="comma", ignore_case=False)
    assert (inputs[0], labels) == (np.float32(1.234), ["Cat", "cat"])


def test_numbered_classes_go_by_value_however_they_are_spelt(tmp_path):
    data = table(written(tmp_path, "x;label\nTRUE;10\nfalse;2,0\n1;-1\n0;2\n"), eval_fraction=0)
    assert data.class_names == ["-1", "2", "10"]
    assert data.train.arrays["label"].tolist() == [2, 1, 0, 1]
    assert data.train.arrays["inputs"].ravel().tolist() == [1, -1, 1, -1]


def test_cells_may_span_lines(tmp_path):
    rows = '1, "12 High St, ""B""\nLeeds, UK" ,a,ok\n2,5" tall,b,"one\n\ntwo"'
    inputs, labels = raw(written(tmp_path, "x,at,label,note\n" + rows), ignore=["at", "note"])
    assert (inputs.ravel().tolist(), labels) == ([1, 2], ["a", "b"])


def test_a_file_of_several_pieces_may_be_cut_within_a_cell(tmp_path):
    rows = "".join(f'{i * i},"{"word " * 999}\nend",{"ab"[i % 2]}\n' for i in range(300))
    for content in (rows, rows.replace("\nend", "")):
        inputs, labels = raw(written(tmp_path, "x,note,label\n" + content), ignore="note")
        assert inputs.ravel().tolist() == [i * i for i in range(300)] and labels == ["a", "b"] * 150


def test_zeros_that_merge_no_classes_are_dropped(tmp_path):
    labels = raw(written(tmp_path, "x,label\n1,01\n2,01.0\n3,0\n4,0.000\n5,10\n6,+10.00\n"))[1]
    assert labels == ["1", "1", "0", "0", "10", "10"]


def test_doubtful_classes_and_inputs_are_used_with_a_warning(tmp_path, caplog):
    rows = "".join(
        f"{i * i},{'ny'[i % 2]},{i % 2 * 5},{['null', 'weak'][i % 2]}\n" for i in range(8)
    )
    assert raw(written(tmp_path, "x,late,code,label\n" + rows))[1] == ["null", "weak"] * 4
    assert {*re.findall("'(.*)' is the label in other words", caplog.text)} == {"late", "code"}
    assert "'null' is a class" in caplog.text and "task=regress" not in caplog.text
    raw(written(tmp_path, "x,label\n1,1.5\n2,3.0\n"))
    assert "task=regress" in caplog.text
    raw(written(tmp_path, "who,label\nAl,a\nBo,b\nCy,a\n"))
    assert "'who' has 3 categories in 3 rows" in caplog.text
    caplog.clear()
    rows = "".join(f"{i % 7},{i * i * 1.8 + 32},{i * i}\n" for i in range(20))
    table(written(tmp_path, "x,fahrenheit,label\n" + rows), regress=True)
    assert re.findall("'(.*)' is the label in other words", caplog.text) == ["fahrenheit"]


def test_columns_that_number_the_rows_are_no_inputs(tmp_path, caplog):
    rows = "".join(
        f"{i % 3},{10**11 + i * 7},u{i},{i * 7 % 60},{i % 4},{i * i},{i // 30}\n" for i in range(60)
    )
    path = written(tmp_path, "Unnamed: 0.1,PassengerId,user_id,day,shop_id,x,label\n" + rows)
    assert table(path).derived["columns"] == ["shop_id", "x"]
    assert len(re.findall("seems to number the rows.*data.numeric", caplog.text)) == 4
    assert table(path, numeric=["day"]).derived["columns"] == ["day", "shop_id", "x"]
    line = written(tmp_path, "x,label\n" + "".join(f"{i},{i * i}\n" for i in range(20)))
    assert table(line, regress=True).derived["columns"] == ["x"]


def test_one_refusal_lists_every_column_and_its_overrides_get_past_it(tmp_path):
    rows = "".join(
        f"{i},n{i}x,< {i % 2} GBP,{i % 2} kg,01/0{i % 9 + 1}/2024,{i % 3 or ''},{'Aa'[i % 2]},"
        f'"{i + 1},000",{i % 2 or ""},,{"pq"[i // 15]}\n'
        for i in range(30)
    )
    names = "note,who,money (old),it's,day,gaps,case,size,,none,label\n"
    path = written(tmp_path, names + rows)
    with pytest.raises(UsageError) as refusal:
        table(path, ignore=["note"])
    *problems, last = str(refusal.value).splitlines()
    for name in names.split(",")[1:-1]:
        assert any((repr(name) if name else "column 9") in problem for problem in problems)
    parsed = OverridesParser.create().parse_overrides(shlex.split(last.partition("add: ")[2]))
    keys = {found.key_or_group.removeprefix("data."): found.value() for found in parsed}
    assert table(path, **keys).derived["columns"] == ["money (old)", "it's", "gaps", "case", "size"]


@pytest.mark.parametrize(
    "content",
    [
        'label\tx\na\tone\nb\t"two\nb\tthree\na\t4"\n',
        'x\tlabel\none\ta\n"two\tb\nthree\tb\n4"\ta\n',
        'label,x\na,one\nb,"two\nb,three\na,4"\n',
        'x,label\nzero,b\none,a\n"two,b\n4",a\n',
    ],
)
def test_a_bare_quote_swallows_no_rows(content, tmp_path):
    with pytest.raises(UsageError, match=r"runs on.*data\.quoting=false"):
        raw(path := written(tmp_path, content))
    assert len(raw(path, quoting=False)[1]) == 4 > len(raw(path, quoting=True)[1])


@pytest.mark.parametrize("test", ["x\n5\n", "x,label\n5,-1\n", "x,label\n5,\n"])
def test_a_test_file_with_no_labels_is_left_out_and_named(test, tmp_path, caplog):
    written(tmp_path, "x,label\n" + "1,a\n2,b\n" * 5, "train.csv")
    written(tmp_path, test, "test.csv")
    data = table(str(tmp_path))
    assert (len(data.train), len(data.eval)) == (8, 2) and "test.csv has no labels" in caplog.text


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    with open(path := written(tmp_path, CLEAN), "ab") as file:
        file.truncate(sheet.MOST_TEXT_BYTES + 1)
    with pytest.raises(UsageError, match="data=arrays"):
        table(path)
    monkeypatch.setattr(sheet, "MOST_TEXT_BYTES", 5000)
    with pytest.raises(UsageError, match="data=arrays"):
        table(written(tmp_path, gzip.compress(CLEAN.encode() * 99), "a.csv.gz"))


def flowers(rows=range(100)):
    return "x,fixed,label\n" + "".join(f"{i * i},3,{'ab'[i >= 70]}\n" for i in rows)


def test_the_split_keeps_each_class_share_and_scaling_comes_from_training_alone(tmp_path):
    data = table(written(tmp_path, flowers()))
    held = [row - 2 for row in data.derived["split"]["held_out"]]
    x = np.arange(100.0) ** 2
    train = np.delete(x, held)
    assert np.bincount(data.eval.arrays["label"]).tolist() == [14, 6]
    assert np.allclose(data.eval.arrays["inputs"][:, 0], (x[held] - train.mean()) / train.std())
    assert len(data.train) == 80 and not data.train.arrays["inputs"][:, 1].any()
    with pytest.raises(UsageError, match=r"b\.csv, row 2.*no label 'c'"):
        table(
            written(tmp_path, flowers()),
            eval_path=written(tmp_path, "x,fixed,label\n1,3,c", "b.csv"),
        )


@pytest.mark.slow
def test_eval_py_reads_another_file_with_the_runs_columns_classes_and_scale(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "data=table", f"data.path={written(tmp_path, flowers())}")
    run.train()
    held = json.loads((run.dir / "data.json").read_text())["derived"]["split"]["held_out"]
    lines = flowers(row - 2 for row in held).splitlines()
    other = "".join(";".join(line.split(",")[::-1]) + ";note\n" for line in lines)
    path = written(tmp_path, other.replace("x;", "X;"), "other.csv")
    assert run.evaluated(f"data.eval_path={path}")["metrics"] == run.result["metrics"]
    assert "give it as data.eval_path" in run.eval(f"data.path={path}", code=2).output
    moved = written(tmp_path, flowers(), "moved.csv")
    assert run.evaluated(f"data.path={moved}")["metrics"] == run.result["metrics"]
    assert "Name a new file" in run.eval(f"output={moved}", code=2).output
    swapped = "".join(",".join(line.split(",")[::-1]) + "\n" for line in flowers().splitlines())
    again = Run(tmp_path / "again", *run.overrides, f"run.init_from={run.dir}")
    path = written(tmp_path, swapped, "swapped.csv")
    assert "input 0 was 'x'" in again.train(f"data.path={path}").output
