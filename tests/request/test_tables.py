"""CSV, TSV and Parquet as sample files. pandas, pyarrow and Python's `csv` write them."""

import csv
import datetime
import json
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmos3.batch.samples import load_samples
from cosmos3.cli import main
from cosmos3.errors import Cosmos3Warning, InputError

ROWS = [
    dict(name="007", prompt='A "red" ball, moving left; fast.', seed=1234, guidance_scale=6.5, normalize_cfg=True),
    dict(name="café", prompt="1,5\ntwo lines", guidance_scale=2.125, resolution=480),
]
LABELS = [dict(weather="rain", speed=1.25, wet=True), dict(weather="NA", speed=0.5, wet=False)]
FRAME = pd.json_normalize([row | {"extra": labels} for row, labels in zip(ROWS, LABELS, strict=True)])
EXPECTED = [ROWS[0] | {"extra": LABELS[0]}, ROWS[1] | {"resolution": "480", "extra": LABELS[1]}]


def fields(path):
    return [sample.config.fields for sample in load_samples([str(path)])]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "t.csv").write_text(text)
        return fields(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"),
        dict(index=False, sep="\t", encoding="utf-16"),
        dict(index=False, sep="|", quoting=csv.QUOTE_ALL, na_rep="NA"),
        dict(index=False, decimal=",", header=[name.replace("_", " ").upper() for name in FRAME]),
    ],
)
def test_what_pandas_saves_reads_the_same(tmp_path, options):
    FRAME.to_csv(tmp_path / "T.CSV", **options)
    assert fields(tmp_path / "T.CSV") == EXPECTED


def test_parquet_reads_the_same_flat_or_nested(tmp_path):
    FRAME.set_axis([5, 3]).astype({"extra.speed": "float32"}).to_parquet(tmp_path / "flat.parquet")
    assert fields(tmp_path / "flat.parquet") == EXPECTED
    nested = dict(
        pass_budget=pa.array([0.4], pa.float32()),
        guidance_interval=[[400, 1000]],
        seed=pa.array([2**64 - 1], pa.uint64()),
        extra=[dict(day=datetime.date(2026, 3, 1), code="1.10")],
    )
    pq.write_table(pa.table(nested), tmp_path / "nested.parquet")
    labels = dict(day="2026-03-01", code="1.10")
    expected = dict(pass_budget=0.4, guidance_interval=(400, 1000), seed=2**64 - 1, extra=labels)
    assert fields(tmp_path / "nested.parquet") == [expected]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (dict(seed=[2.0**60]), "has rounded it"),
        (dict(image=[dict(bytes=b"\x89PNG", path="a.png")]), "holds binary data"),
        (dict(prompt=pa.DictionaryArray.from_arrays([0] * 2000, ["a" * 199_000])), "expands past"),
    ],
)
def test_parquet_is_refused_with_the_cause(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", store_schema=False)
    with pytest.raises(InputError, match=message):
        fields(tmp_path / "t.parquet")


def test_a_title_empty_rows_and_a_repeated_header_are_skipped(read):
    with pytest.warns(Cosmos3Warning, match="line 2 is above the header"):
        samples = read("sep=;\nPrompt;;\n;;\n Prompt ;Seed;\n\nball, red;1;\n;;\nprompt;seed;\nbox\n")
    assert samples == [dict(prompt="ball, red", seed=1), dict(prompt="box")]


def test_under_one_heading_commas_are_text(read):
    assert read('prompt\nred, round\n"blue, square"\n') == [dict(prompt="red, round"), dict(prompt="blue, square")]
    assert read("extra.a;prompt\nx;y\n") == [dict(prompt="y", extra=dict(a="x"))]


@pytest.mark.parametrize(
    ("separator", "column", "cell", "value"),
    [
        (";", "seed", "1.234", 1234),
        (";", "seed", "1 234 567", 1234567),
        (",", "seed", "1,000", 1000),
        (",", "seed", "1e+05", 100000),
        (",", "seed", str(2**64 - 1), 2**64 - 1),
        (",", "fps", "23,976", 23.976),
        (";", "fps", "23.976", 23.976),
        (";", "pass_budget", "40 %", 0.4),
        (";", "lora_scale", "\u2212,5", -0.5),
        (";", "normalize_cfg", "WAHR", True),
        (",", "normalize_cfg", "no", False),
        (",", "negative_metadata_mode", "None", "none"),
        (",", "guidance_interval", "[400, 1000]", (400, 1000)),
        (",", "name", '=""007""', "007"),
    ],
)
def test_a_cell_is_read_by_its_fields_type(read, separator, column, cell, value):
    assert read(f'prompt{separator}{column}\na{separator}"{cell}"\n')[0][column] == value


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2,50", "n/a"], [1, 2.5, None]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["007", "12"], ["007", "12"]),
        (["1.9", "1.10"], ["1.9", "1.10"]),
        (["12E3", "5"], ["12E3", "5"]),
        (["no", "5", "=1+1"], ["no", "5", "=1+1"]),
    ],
)
def test_a_column_of_labels_has_one_type(read, cells, values):
    samples = read("prompt;extra.My.Label\n" + "".join(f"a;{cell}\n" for cell in cells))
    assert [sample.get("extra", {}).get("My.Label") for sample in samples] == values


def test_dotted_columns_fill_a_field_and_paths_start_at_the_table(read, tmp_path):
    [sample] = read(
        "edge.weight;edge;depth.control_path;image;cosmos3_mixed_precision.first_steps\n0,5;true;1.mp4;a.png;2"
    )
    assert (sample["edge"].weight, sample["depth"].control_path) == (0.5, str(tmp_path / "1.mp4"))
    assert (sample["vision_path"], sample["policy"].first_steps) == (str(tmp_path / "a.png"), 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,Weather\na,b", "unknown column 'Weather'.*name it 'extra.weather'"),
        ("promt,seed\na,1", "Did you mean 'prompt'"),
        ("A red ball.\nA box.", "no header that names a field"),
        ("prompt,seed,SEED\na,1,2", "'SEED' appears twice"),
        ("prompt,,seed\na,b,2", "column 2 has values, but no name"),
        ("prompt,negative_prompt\na,\nred, round,\n", "line 3: has 3 cells, but the header has 2"),
        ('prompt,seed\n"red,1\nblue,2\n', "line 2: is not valid CSV"),
        ('prompt,seed\n"Stop" says the sign,1\n', "line 2: is not valid CSV"),
        ("prompt,seed\na,1.23457E+11", "a spreadsheet has rounded it"),
        ("prompt,seed\na,12.125", "seed is 12.125"),
        ("prompt;seed\na;1.000", "thousands or decimals. Write 1000, or 1.0000"),
        ("prompt;extra.n\na;1,234", "thousands or decimals"),
        ("prompt,seed\n#REF!,1", "formula's error"),
        ("prompt,seed\na,1\nTotal,1", "line 3: looks like a row of totals"),
        ("prompt,fps\n,(Hz)\na,1", "line 2: looks like a row of units"),
        ('prompt,seed\n"a\nb",x\nc,y', r"line 2: seed is 'x'(.|\n)*line 4: seed is 'y'"),
        ("prompt,seed\n", "no sample"),
    ],
)
def test_what_cannot_be_read_safely_names_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "row",
    [
        {"guidance_interval": (400, 1000), "condition_frame_indexes_vision": (0,)},
        {"edge": {"control_path": None, "weight": 0.5}},
        {"chunk_prompts": ['It\'s red, and "round".', "two\nlines"]},
        {"extra": {"note": "a\\b\tc", "gap": None, "wet": True, "pair": (1, 1e-05)}},
        {"actions": [(0.5, 1), (2, 3)]},
    ],
)
def test_a_cell_as_python_prints_it_means_what_its_json_would(tmp_path, row):
    pd.DataFrame([row]).to_csv(tmp_path / "t.csv")
    (tmp_path / "t.json").write_text(json.dumps(row))
    assert fields(tmp_path / "t.csv") == fields(tmp_path / "t.json")


@pytest.mark.parametrize("text", ["chunk_prompts\n{}\n", "chunk_prompts.0000000019999999999\ngo\n"])
def test_chunk_prompts_without_usable_numbers_are_named(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=r"t\.csv.*chunk_prompts"):
        fields(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "row",
    [
        {"extra": {"gap": float("nan")}},
        {"extra": {"speed": np.float32(0.5)}},
        {"extra": {"place": np.array([1, 2])}},
        {"edge": {"control_path": Path("a.mp4")}},
        {"prompt": {"subject": "a ball"}},
        {"guidance_interval": np.array([400, 1000])},
    ],
)
def test_other_values_of_python_draw_a_warning(tmp_path, row):
    pd.DataFrame([row]).to_csv(tmp_path / "t.csv")
    with pytest.warns(Cosmos3Warning, match="Write it as JSON"), suppress(InputError):
        fields(tmp_path / "t.csv")


def test_a_row_of_placeholders_is_warned_of(read):
    with pytest.warns(Cosmos3Warning, match="line 2: sets no field"):
        read("prompt,seed,fps\n,-,-\nA ball.,1,2\n")


def test_a_prompt_that_may_have_lost_its_quotes_is_warned_of(read):
    with pytest.warns(Cosmos3Warning, match="line 2: prompt ends at a comma, and 'moving left' is read as negative"):
        read("prompt,negative_prompt\nA ball, moving left\n")


TEXTS = st.text("ab,;|\t\"' \n#=é1", max_size=12).map("x{}x".format)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXTS, st.integers(0, 2**64 - 1), st.floats(0, 100)), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "t.tsv"
    rows = [(prompt, seed, round(scale, 3)) for prompt, seed, scale in rows]
    with path.open("w", newline="") as file:
        spelled = [(p, seed, str(scale).replace(".", ",") if separator == ";" else scale) for p, seed, scale in rows]
        csv.writer(file, delimiter=separator).writerows([("prompt", "seed", "guidance_scale"), *spelled])
    with warnings.catch_warnings(action="error"):
        assert [(row["prompt"], row["seed"], row["guidance_scale"]) for row in fields(path)] == rows


def test_a_table_plans_as_its_json_lines_do(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("Prompt;Steps;extra.set\nA red ball.;4;a\nA box.;;\n")
    lines = [dict(prompt="A red ball.", steps=4, extra=dict(set="a")), dict(prompt="A box.")]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    plans = []
    for name in ("t.csv", "t.jsonl"):
        assert main(["generate", "-i", str(tmp_path / name), "-o", str(tmp_path / "out"), "--dry-run"]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1] and json.loads(plans[0].splitlines()[1])["name"] == "t_1"
