"""Sample and config files as people really save them."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cosmos3.batch.samples import load_samples
from cosmos3.errors import InputError
from cosmos3.request.documents import parse_json, parse_yaml
from cosmos3.request.files import parse_assignments, read_config

PROMPT = "Un café à Zürich, 赤い球, робот 🤖"
TEXTS = {
    ".json": f'{{\n  "prompt": "{PROMPT}",\n\n  "seed": "7", "aspect_ratio": "16:9", "model_mode": "Text2Video"\n}}\n',
    ".jsonl": f'\n{{"prompt": "{PROMPT}", "seed": 7.0, "aspect_ratio": "16,9", "model_mode": "TEXT2VIDEO"}}\n \n',
    ".yaml": f"prompt: {PROMPT}\n\nseed: 007\naspect_ratio: 16:9\nmodel_mode: text2video\nfps:\n",
    ".toml": f'prompt = "{PROMPT}"\n\nseed = 7\naspect_ratio = "16 x 9"\nmode = "text2video"\n',
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
    max_leaves=8,
)


def fields_of(path):
    (sample,) = load_samples([str(path)])
    return sample.config.fields


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_sample(tmp_path, suffix, encoding):
    for newline, name in (("\n", f"a{suffix}"), ("\r\n", f"É [1]{suffix.upper()}")):
        (tmp_path / name).write_text(TEXTS[suffix], encoding, newline=newline)
        assert fields_of(tmp_path / name) == {"prompt": PROMPT, "seed": 7, "aspect_ratio": "16,9", "mode": "text2video"}


@pytest.mark.parametrize("text", ["1.10", "no", "True", "1e3", "010", "2024-01-02", "12:30"])
def test_yaml_leaves_a_name_or_prompt_as_typed(tmp_path, text):
    (path := tmp_path / "a.yaml").write_text(f"name: {text}\nprompt: {text}\n")
    assert fields_of(path) == {"name": text, "prompt": text}


def aliases(leaf, levels):
    lines = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, levels)]
    return "\n".join(["extra:", f"  a0: &a0 {leaf}", *lines])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', "the key 'seed' appears twice"),
        ("a.yaml", "seed: 1\nseed: 2", "the key 'seed' appears twice"),
        ("a.toml", "seed = 1\nseed = 2\n", "not valid TOML.*line 2"),
        ("a.json", '{\n"seed": 1,\n}', "not valid JSON.*line [23]"),
        ("a.yaml", "seed: 1\nprompt: A sign: stop", "not valid YAML in line 2.*A sign: stop.*quotes"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.yaml", "seed: !!bool maybe", "not valid YAML"),
        ("a.jsonl", '{}\n\n{"seed": -1}', "line 3: seed is -1"),
        ("a.json", "// mine\n{}", "in line 1, near '// mine.*no comments"),
        ("a.json", "", "is empty"),
        ("a.jsonl", "[\n{},\n{}\n]", "one JSON value over many lines"),
        ("a.jsonl", "\n", "holds no sample"),
        ("a.yaml", "", "holds nothing"),
        ("a.json", "[{}, {}]", "lines of a .jsonl file"),
        ("a.txt", "{}", "must end in one of .json, .jsonl"),
        ("a.json", '{"format_version": 2}', "Upgrade cosmos3"),
        ("a.json", '{"pickle_file": "a.pkl"}', "pickle_file is refused"),
        ("a.json", '{"scheduler": {"a": "\\ud800"}}', "scheduler is .*not text"),
        ("a.json", '{"name": "../a"}', "inside the output folder"),
        ("a.json", '{"name": "/a"}', "inside the output folder"),
        ("a.json", '{"extra": ' + "[" * 40 + "]" * 40 + "}", "32 levels"),
        ("a.json", "[" * 100_000, "32 levels"),
        ("a.yaml", "extra: &a {b: *a}", "32 levels"),
        ("a.yaml", aliases(1, 10), "1,000,000 values"),
        ("a.yaml", aliases("x" * 10_000, 7), "256 MiB of text"),
        ("a.yaml", "#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}.*{message}"):
        load_samples([str(path)])


def test_a_windows_code_page_is_not_guessed(tmp_path):
    (path := tmp_path / "a.yaml").write_text("seed: 1\nprompt: café\n", "cp1252")
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read_config(path)


def test_yaml_merges_still_work():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "") == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


@given(VALUES)
def test_what_other_writers_write_is_read_back(value):
    assert parse_json(json.dumps(value), "") == value
    assert parse_yaml(yaml.safe_dump(value), "") == value


@given(
    st.sampled_from(sorted(TEXTS)),
    st.integers(0, 120),
    st.binary(max_size=3) | st.text("{}[]:,&*!'\"-\n\t", max_size=4),
)
def test_a_typo_is_read_or_refused_by_name(tmp_path_factory, suffix, at, typo):
    data, path = TEXTS[suffix].encode(), tmp_path_factory.getbasetemp() / f"typo{suffix}"
    path.write_bytes(data[:at] + (typo if isinstance(typo, bytes) else typo.encode()) + data[at + 1 :])
    try:
        load_samples([str(path)])
    except InputError as error:
        assert all(line.startswith(str(path)) for line in str(error).splitlines())


@given(st.text())
def test_set_takes_any_prompt_as_written(text):
    assert parse_assignments([f"prompt={text}", "a.b=1", "a.c=[0, 2]"]) == {"prompt": text, "a": {"b": 1, "c": [0, 2]}}


def test_globs_run_sorted_and_each_file_once(tmp_path):
    for name in ("b.json", "a.json", "c.yaml"):
        (tmp_path / name).write_text("{}")
    samples = load_samples([f"{tmp_path}/?.json", f"{tmp_path}/*"])
    assert [sample.default_name for sample in samples] == ["a", "b", "c"]
