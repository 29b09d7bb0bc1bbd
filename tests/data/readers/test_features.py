"""Categories, gaps, dates, folds and numbers to predict, judged by pandas and scikit-learn."""

import csv
import io
import json
import random

import numpy as np
import pytest

from tests.data.readers.released import written
from trainkeel import UsageError
from trainkeel.run import migrate

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

from sklearn.impute import SimpleImputer  # noqa: E402
from sklearn.preprocessing import OneHotEncoder  # noqa: E402

from tests.samples.tables import houses  # noqa: E402
from trainkeel.data.readers.table import table  # noqa: E402

GAPS = "size,age,colour,label\n1,30,red,a\n2,,red,b\n3,41,blue,a\n4,NA,?,b\n5,1,red,\n6,8,blue,b\n"


def rows_of(source):
    return [int(source.origin(i).rpartition(" ")[2]) - 2 for i in range(len(source))]


@pytest.mark.parametrize("save", ["to_csv", "to_parquet", "to_json"])
def test_a_mixed_table_is_encoded_from_its_training_rows_as_scikit_learn_would(save, tmp_path):
    frame = houses(200).drop(columns="sold")
    held = rows_of(
        table(written(tmp_path, frame.to_csv()), "price", regress=True, missing="fill").eval
    )
    frame.loc[held[0], "district"] = "seen in no training row"
    options = {"orient": "records", "lines": True, "double_precision": 15} if "json" in save else {}
    getattr(frame, save)(path := tmp_path / ("a.jsonl" if options else "a"), **options)
    data = table(str(path), "price", regress=True, missing="fill")

    train, expected = frame.drop(index=held), []
    for name in data.derived["columns"]:
        if name in ("district", "garden"):
            known = [sorted(train[name].dropna().unique())]
            coder = OneHotEncoder(categories=known, handle_unknown="ignore", sparse_output=False)
            expected.append(coder.fit(train[[name]]).transform(frame[[name]]))
            assert data.derived["categories"][name] == known[0]
        else:
            filled = SimpleImputer().fit(train[[name]]).transform(frame[[name]])
            expected.append((filled - train[name].mean()) / train[name].std(ddof=0))
    np.testing.assert_allclose(data.eval.arrays["inputs"], np.hstack(expected)[held], atol=1e-5)
    np.testing.assert_allclose(data.eval.arrays["label"], frame.price[held])
    assert data.derived["label_std"] == pytest.approx(train.price.std(ddof=0))


def test_gaps_are_refused_dropped_or_filled(tmp_path, caplog):
    path, keys = written(tmp_path, GAPS), {"eval_fraction": 0, "normalize": False}
    with pytest.raises(UsageError, match=r"row 3, column 'age'.*missing=drop.*missing=fill"):
        table(written(tmp_path, GAPS.replace("red,\n", "red,a\n"), "b.csv"))
    data = table(path, eval_path=written(tmp_path, GAPS, "b.csv"), missing="drop", **keys)
    assert rows_of(data.train) == rows_of(data.eval) == [0, 2, 5]
    assert "b.csv: dropping 3 of 6 rows" in caplog.text
    filled = table(path, missing="fill", **keys).train
    assert rows_of(filled) == [0, 1, 2, 3, 5]
    assert filled[3]["inputs"].tolist() == pytest.approx([4, 79 / 3, 0, 0])


def test_numbers_can_be_categories_and_none_is_one(tmp_path):
    path = written(tmp_path, "doors,extra,label\n" + "2,None,a\n5more,Roof,b\n10,None,a\n" * 2)
    data = table(path, categorical=[0], eval_fraction=0)
    assert data.derived["categories"] == {"doors": ["2", "10", "5more"], "extra": ["None", "Roof"]}
    assert data.train[2]["inputs"].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "days",
    [
        ("1970-01-02", "1970-02-01 12:00"),
        ("1970/1/2 0:00", "1970/2/1 12:00"),
        ("1970/01/02", "1970-02-01T12:00:00.000"),
        ("1970-01-02T00:00:00Z", "1970-02-01T17:30:00+05:30"),
    ],
)
def test_dates_are_days_since_1970(days, tmp_path):
    path = written(tmp_path, "day,label\n{},a\n{},b\n".format(*days))
    inputs = table(path, eval_fraction=0, normalize=False).train.arrays["inputs"]
    assert inputs.ravel().tolist() == [1, 31.5]


@pytest.mark.parametrize("regress", [False, True])
def test_each_row_is_in_one_fold_and_the_folds_are_alike(regress, tmp_path):
    path = written(tmp_path, houses(203).to_csv(index=False))
    keys = {"label": "price" if regress else "sold", "regress": regress, "missing": "fill"}
    folds = [table(path, folds=4, fold=fold, **keys) for fold in range(4)]
    assert sorted(row for data in folds for row in rows_of(data.eval)) == list(range(203))
    assert all(sorted(rows_of(d.train) + rows_of(d.eval)) == list(range(203)) for d in folds)
    labels = [data.eval.arrays["label"] for data in folds]
    cut = np.median(np.concatenate(labels)) if regress else 0
    assert np.ptp([(part > cut).sum() for part in labels]) <= 1
    both = table(path, eval_path=written(tmp_path, houses(9).to_csv(), "b.csv"), folds=4, **keys)
    assert (rows_of(both.eval), len(both.evals["other"])) == (rows_of(folds[0].eval), 9)
    for wrong in ({"folds": 4, "fold": 4}, {"folds": 1}, {"fold": 1}, {"folds": 204}):
        with pytest.raises(UsageError, match=r"data\.folds"):
            table(path, **keys, **wrong)


def test_rows_with_no_label_are_encoded_as_in_training_and_none_is_dropped(tmp_path, caplog):
    data = table(written(tmp_path, GAPS), missing="drop", eval_fraction=0)
    path = written(tmp_path, "Colour;note;age;size\nblue;x;41;3\nNA;NA;NA;NA\nteal;;8;6\n", "b.csv")
    found = table("gone", missing="drop", derived=data.derived, predict_path=path).eval.arrays
    known = data.train.arrays["inputs"].tolist()
    assert found.keys() == {"inputs"} and "1 rows have a 'colour' that training" in caplog.text
    assert found["inputs"].tolist() == [known[1], [0, 0, 0, 0], [*known[2][:2], 0, 0]]


@pytest.mark.parametrize("content", ["3,40\n", "1,3,40\n"])
def test_a_file_with_no_header_may_leave_the_label_out(content, tmp_path):
    data = table(written(tmp_path, "0,1,20\n1,3,40\n"), label=0, eval_fraction=0)
    found = table("gone", derived=data.derived, predict_path=written(tmp_path, content)).eval
    assert found.arrays["inputs"].tolist() == [[1, 1]]


@pytest.mark.parametrize("first", ["#N/A", "-", "None"])
def test_a_gap_in_the_first_row_makes_it_no_header_and_no_comment(first, tmp_path):
    path = written(tmp_path, f"{first},5,0\n2,6,1\n3,7,0\n4,9,1\n")
    assert len(table(path, -1, missing="fill", eval_fraction=0).train) == 4


def test_rows_to_predict_are_not_taken_for_a_header_that_the_file_lacks(tmp_path):
    path = written(tmp_path, "0,1,5\n1,0,6\n1,1,5\n0,0,6\n")
    learnt = table(path, 2, eval_fraction=0, header=False, normalize=False).derived
    (folder := tmp_path / "new").mkdir()
    written(folder, "1,1\n0,1\n1,0\n"), written(folder, "", "_SUCCESS")
    data = table(path, 2, header=False, derived=learnt, predict_path=str(folder))
    assert data.eval.arrays["inputs"].tolist() == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("content", "key"), [("x;y\n1,250;2\n", "decimal"), ('x,y\n"1,2\n3,4\n5",6\n', "quoting")]
)
def test_rows_to_predict_that_can_be_read_in_two_ways_are_refused(content, key, tmp_path):
    learnt = table(written(tmp_path, "x,y,label\n1.5,2,a\n2.5,3,b\n"), eval_fraction=0).derived
    with pytest.raises(UsageError, match=rf"data\.{key}"):
        table("gone", derived=learnt, predict_path=written(tmp_path, content))


def test_a_given_decimal_mark_holds_where_the_cells_suggest_the_other(tmp_path):
    path = written(tmp_path, "x,label\n1.250,a\n2.500,b\n")
    data = table(path, decimal="comma", eval_fraction=0, normalize=False)
    assert data.train.arrays["inputs"].ravel().tolist() == [1250, 2500]


def test_the_date_that_stands_for_never_is_read(tmp_path):
    days = ["2024-01-31", "9999-12-31", "2024-02-01 12:00:00.000000000"]
    path = written(tmp_path, "end,label\n" + "".join(f"{day},{day[-1]}\n" for day in days))
    data = table(path, eval_fraction=0, normalize=False)
    assert data.train.arrays["inputs"].ravel().tolist() == [19753, 2932896, 19754.5]


def test_a_column_that_only_a_later_shard_has_is_refused(tmp_path):
    written(tmp_path, "x,label\n1,a\n2,b\n"), written(tmp_path, "x,y,label\n1,2,a\n", "b.csv")
    with pytest.raises(UsageError, match=r"no column 'y' \(in b.csv\)"):
        table(str(tmp_path))


def test_na_is_a_category_unless_the_user_says_that_there_are_gaps(tmp_path):
    path = written(tmp_path, "region,label\n" + "EU,a\nNA,b\nAS,a\n" * 4)
    for keys in ({}, {"missing": "drop", "categorical": "region"}):
        assert table(path, **keys).derived["categories"] == {"region": ["AS", "EU", "NA"]}
    assert len(table(path, missing="drop", eval_fraction=0).train) == 8


def test_a_label_with_a_large_offset_keeps_its_digits(tmp_path):
    path = written(tmp_path, "x,label\n" + "".join(f"{i % 3},{1700000000 + i}\n" for i in range(9)))
    data = table(path, regress=True, eval_fraction=0)
    narrowed = data.train.arrays["label"].astype(np.float32)
    assert (narrowed.astype(float) + data.derived["label_offset"] == 1.7e9 + np.arange(9)).all()


def test_a_run_that_continues_keeps_its_coding_unless_a_key_changes_it(tmp_path):
    rows = "x,kind,label\n" + "".join(f"{i * i},{'pq'[i % 3 > 0]},{i % 2}\n" for i in range(20))
    first = table(written(tmp_path, rows))
    previous = json.loads(json.dumps(first.derived))
    grown = table(path := written(tmp_path, rows + "9000,new,1\n"), previous=previous)
    assert grown.eval.fingerprint() == first.eval.fingerprint() and len(grown.train) == 17
    assert table(path, previous=previous, normalize=False).derived["scale"] == [1, 1]


NUMBERS = ["7", "1.250", "1,250", "2.5", "2,5", "1.250,5", "1,250.5", "NA", "", "-", "true"]
WORDS = ["EU", "eu", "NA", "None", "-", "?", "", "1", "01", "1.0", "2024-01-31", "#1", 'a "b" , c']


def saved(folder, rows, form, header):
    if form == "jsonl":
        lines = (json.dumps(dict(zip(header, row, strict=False))) + "\n" for row in rows)
        return written(folder, "".join(lines), "a.jsonl")
    csv.writer(text := io.StringIO(), delimiter=form).writerows([header, *rows] if header else rows)
    return written(folder, text.getvalue())


@pytest.mark.parametrize("seed", range(6))
def test_a_row_means_the_same_alone_as_within_any_file(seed, tmp_path):
    """The model sees only these inputs, so its prediction is the same too."""
    rng, form = random.Random(seed), [",", ";", "\t", "jsonl"][seed % 4]
    header = ["x", "y", "kind", "label"] if seed % 5 or form == "jsonl" else []
    keys = {"label": 3, "missing": "fill", "ignore_case": False, "categorical": [2]}
    keys |= {"header": bool(header), "eval_fraction": 0}

    def inputs(rows):
        try:
            path = saved(tmp_path, rows, form, header[:3])
            return (
                table("", **keys, derived=learnt, predict_path=path).eval.arrays["inputs"].tolist()
            )
        except UsageError:
            return None

    own = [["7", "3"], ["1.250", "2,5"], ["1,250", "2.5"]][seed % 3]
    words = ["1", "2", "None"] if seed % 2 else ["EU", "NA", "None", "2024-01-31", 'a "b" , c']
    trained = [[own[i % 2], str(i % 4), words[i % len(words)], "ab"[i % 2]] for i in range(10)]
    data = table(saved(tmp_path, trained, form, header), **keys)
    learnt = json.loads(json.dumps(data.derived))
    for row, expected in zip(trained[:5], data.train.arrays["inputs"].tolist(), strict=False):
        assert inputs([row[:3]]) == [expected]

    compared = 0
    for _ in range(6):
        rows = [[rng.choice(NUMBERS), rng.choice("59"), rng.choice(WORDS)] for _ in range(3)]
        if (together := inputs(rows)) is not None:
            assert [inputs([row]) for row in rows] == [[row] for row in together], rows
            compared += 1
    assert compared


def test_a_released_run_keeps_the_coding_that_it_had(tmp_path):
    """It trained on Id, took NA for a gap, and stored no decimal mark."""
    rows = "".join(f'{i},1.250,"2,5",{["EU", "NA"][i % 2]},{"ab"[i // 5]}\n' for i in range(10))
    keys = {"path": written(tmp_path, "Id,km,l,region,label\n" + rows), "eval_fraction": 0}
    keys |= {"missing": "fill", "categorical": ["region"], "normalize": False}
    derived = {"label": "label", "columns": ["Id", "km", "l", "region"], "dates": []}
    derived |= {"categories": {"region": ["EU"]}, "class_names": ["a", "b"]}
    derived |= {"mean": [0] * 4, "scale": [1] * 4}
    node = keys | {"_target_": "trainkeel.data.readers.table.table"}
    previous = migrate.data_record({"data": node}, {"derived": derived})["derived"]
    inputs = table(**keys, previous=previous).train.arrays["inputs"]
    assert inputs[:2].tolist() == [[0, 1250, 2.5, 1], [1, 1250, 2.5, 0]]
