import copy
import csv
import gzip
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rehit.cli.main import main
from rehit.core.errors import ConfigError, InputError
from rehit.core.loading import load_function
from rehit.training import TokenDataset, build_dataset
from rehit.training.dataset.folder import Folder
from rehit.training.dataset.tokenizer import TokenizerSpec, resolve_tokenizer
from tests.training.conftest import documents_in, sentences, write_jsonl

TEXTS = [*sentences(12), "  spaces stay ", 'a "quote", a; b\tc', "<|end|> in text"]


def as_csv(texts, separator=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *enumerate(texts)])
    return text.getvalue()


def as_jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def as_parquet(texts, field="text", kind=None):
    buffer = io.BytesIO()
    table = pyarrow.table({"id": range(len(texts)), field: pyarrow.array(texts, kind)})
    pyarrow.parquet.write_table(table, buffer, row_group_size=4)
    return buffer.getvalue()


SAVED = {
    "plain.jsonl": as_jsonl(TEXTS).encode(),
    "windows.JSONL": ("\n" + as_jsonl(TEXTS, "Text")).replace("\n", "\r\n").encode("utf-16"),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-8-sig"),
    "part-0000": gzip.compress(as_jsonl(TEXTS).encode()),
    "plain.csv": as_csv(TEXTS).encode(),
    "excel.csv": ("Corpus;\r\n;\r\n" + as_csv(TEXTS, ";", ("ID", "TEXT ")) + ";\r\n").encode("utf-8-sig"),
    "tabs.tsv.gz": gzip.compress(as_csv(TEXTS, "\t").encode("utf-16")),
    "plain.parquet": as_parquet(TEXTS),
    "large.parquet.gz": gzip.compress(as_parquet(TEXTS, "Text", pyarrow.large_string())),
}


@pytest.mark.parametrize("name", SAVED)
def test_tokens_equal_the_tokenizers_own_however_the_file_was_saved(build, expected, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    report = build(tmp_path / name)
    assert documents_in(report.out) == expected(TEXTS)
    assert report.tokens == sum(map(len, expected(TEXTS)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("unit", "texts"),
    [("auto", ["a é", " b", "c"]), ("paragraphs", ["a é\n b", "c"]), ("whole", ["a é\n b\n \nc\n"])],
)
def test_plain_text_by_line_paragraph_or_file(build, expected, tmp_path, encoding, unit, texts):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("a é\r\n b\r\n \r\nc\r\n".encode(encoding)))
    assert documents_in(build(tmp_path / "a.txt.gz", format=unit).out) == expected(texts)


@pytest.mark.parametrize("largest", [65_535, 65_536, 200_000])
def test_large_ids_do_not_overflow_and_a_saved_length_limit_does_not_cut(tmp_path, largest):
    backend = Tokenizer(models.WordLevel({"[CLS]": 0, "a": 1, "b": largest}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 0)])
    backend.enable_truncation(2)
    backend.enable_padding(length=8)
    files = [write_jsonl(tmp_path / "a.jsonl", ["b a b", "b"]), write_jsonl(tmp_path / "b.jsonl", ["a"])]
    build_dataset(files, backend, tmp_path / "out")
    assert documents_in(tmp_path / "out") == [[0, largest, 1, largest], [0, largest], [0, 1]]
    assert TokenDataset(tmp_path / "out", 4)[1].tolist() == [0, largest, 0, 1]


def test_a_changed_file_rebuilds_only_its_own_shards(build, expected, tmp_path):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", sentences(5, n)) for n in range(4)]
    assert build(tmp_path / "*.jsonl").shards_built == 4
    write_jsonl(files[1], sentences(5, 9))
    report = build(files)
    assert (report.shards_built, report.shards_reused) == (1, 3)
    assert documents_in(report.out) == expected([text for n in (0, 9, 2, 3) for text in sentences(5, n)])
    assert len(list((tmp_path / "out/shards").iterdir())) == 4


def test_appending_to_a_file_keeps_its_earlier_shards(build, tmp_path, small_shards):
    first = build(write_jsonl(tmp_path / "a.jsonl", sentences(100)))
    second = build(write_jsonl(tmp_path / "a.jsonl", sentences(101)))
    assert first.shards_built > 4
    assert second.shards_built == 1


def test_a_rewrite_that_keeps_name_size_and_time_is_recomputed(build, expected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["the cache"])
    before = path.stat()
    build(path)
    write_jsonl(path, ["the stale"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert documents_in(build(path).out) == expected(["the stale"])


def test_settings_and_the_tokenizer_count_in_the_fingerprint(build, tokenizer, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a new word", "title": "the cache"}')
    other = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    other.add_tokens(["new word"])
    seen = [
        documents_in(each().out)
        for each in (
            lambda: build(path),
            lambda: build(path, field="title"),
            lambda: build(path, eos=False),
            lambda: build(path, format="lines"),
            lambda: build_dataset(path, other, tmp_path / "out"),
        )
    ]
    assert len(set(map(repr, seen))) == len(seen)


MAPPING = """
SUFFIX = {constant!r}
def with_prefix(prefix):
    def prepare(row):
        return prefix + row["text"] + SUFFIX
    return prepare
prepare = with_prefix({captured!r})
"""


def mapping(folder, constant=".", captured="a", blank_lines=0):
    (folder / "mapping.py").write_text(
        "\n" * blank_lines + MAPPING.format(constant=constant, captured=captured)
    )
    return load_function(f"{folder}/mapping.py:prepare", "--map")


def test_a_changed_constant_or_captured_value_in_the_map_function_is_recomputed(build, expected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["x"])
    for settings, text in [
        ({}, "ax."),
        ({"constant": "!"}, "ax!"),
        ({"constant": "!", "captured": "b"}, "bx!"),
    ]:
        assert documents_in(build(path, map=mapping(tmp_path, **settings)).out) == expected([text])


def test_moving_the_folder_the_file_or_the_function_still_hits(build, tmp_path, monkeypatch):
    first = build(write_jsonl(tmp_path / "a.jsonl", TEXTS), map=mapping(tmp_path))
    shutil.move(tmp_path / "out", tmp_path / "moved")
    monkeypatch.delattr("rehit.training.dataset.documents.DocumentReader.read")
    moved = shutil.move(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    second = build(moved, "moved", map=mapping(tmp_path, blank_lines=10))
    assert (second.shards_built, second.fingerprint) == (0, first.fingerprint)


class Opaque:
    def __init__(self):
        self.suffix, self.calls, self.endings = "a", 0, (ending for ending in ())


def test_a_function_with_no_stable_hash_warns_and_is_never_reused_unless_versioned(build, expected, tmp_path):
    path, opaque = write_jsonl(tmp_path / "a.jsonl", ["x"]), Opaque()

    def prepare(row):
        opaque.calls += 1
        return row["text"] + opaque.suffix + next(opaque.endings, "")

    for opaque.suffix in "ab":
        with pytest.warns(UserWarning, match="opaque.* no stable hash.*--map-version"):
            assert documents_in(build(path, map=prepare).out) == expected(["x" + opaque.suffix])
    with warnings.catch_warnings(action="error"):
        for version in ("1", "1", "2"):
            build(path, map=prepare, map_version=version)
    assert opaque.calls == 4


def test_files_and_variables_that_the_map_function_reads_count(build, expected, tmp_path, monkeypatch):
    path, banned = write_jsonl(tmp_path / "a.jsonl", ["x", "y", "z"]), tmp_path / "banned.txt"

    def prepare(row):
        return None if row["text"] in banned.read_text() else row["text"] + os.environ["ENDING"]

    for left_out, ending, kept in [
        ("x", ".", ["y.", "z."]),
        ("y", ".", ["x.", "z."]),
        ("y", "!", ["x!", "z!"]),
    ]:
        banned.write_text(left_out)
        monkeypatch.setenv("ENDING", ending)
        assert documents_in(build(path, map=prepare).out) == expected(kept)
    monkeypatch.delattr("rehit.training.dataset.documents.DocumentReader.read")
    assert build(path, map=prepare).documents == 2


def test_a_map_function_with_state_meets_every_row_again(build, expected, tmp_path, monkeypatch):
    def built(*files):
        seen = set()

        def first_only(row):
            is_new = row["text"] not in seen
            seen.add(row["text"])
            return row["text"] if is_new else None

        paths = [write_jsonl(tmp_path / f"{number}.jsonl", list(texts)) for number, texts in enumerate(files)]
        return documents_in(build(paths, map=first_only).out)

    assert built("ab", "bc") == expected("abc")
    assert built("ab", "bca") == expected("abc")
    assert built("bca", "ab") == expected("bca")
    assert built("d", "ab") == expected("dab")
    monkeypatch.delattr("rehit.training.dataset.documents.DocumentReader.read")
    assert built("d", "ab") == expected("dab")


def test_a_flags_text_is_not_taken_for_what_it_names(build, tmp_path):
    for name, value in {"map": "prepare.py:prepare", "chat_template": tmp_path, "workers": "2"}.items():
        with pytest.raises(ConfigError, match=f"^{name} "):
            build(tmp_path / "a.jsonl", **{name: value})


def test_an_empty_name_is_not_the_current_folder(tokenizer_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_jsonl(tmp_path / "a.jsonl", ["x"])
    for tokenizer, out in [("", "out"), (tokenizer_file, "")]:
        with pytest.raises(ConfigError, match=r"^(tokenizer|out) must"):
            build_dataset(path, tokenizer, out)
    assert list(tmp_path.iterdir()) == [path]


def test_a_map_function_may_drop_rows_and_its_errors_name_the_row(build, expected, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("q,a\none,1\ntwo,0\nthree,x\n")

    def prepare(row):
        return {"text": row["q"]} if int(row["a"]) else None

    with pytest.raises(InputError, match=r"a\.csv, line 4: the map function raised ValueError"):
        build(path, map=prepare)
    report = build(path, map=prepare, skip_bad=True)
    assert (documents_in(report.out), report.empty, report.skipped) == (expected(["one"]), 1, 1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x", "id": 1}', "no field 'text'. Fields found: 'body', 'id'"),
        (b'{"text": null}', "'text' is empty"),
        (b'{"text": 5}', "must be text or a list of messages, not 5"),
        (b'{"text": "caf\xe9"}', "0xE9 is not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_a_bad_row_stops_the_build_unless_skipped_and_counted(build, expected, tmp_path, row, cause):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"text": "one"}\n' + row + b'\n{"text": ""}\n{"text": "two"}\n')
    for _ in range(2):  # the second time, from what the first recorded
        with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{cause}.*--skip-bad"):
            build(path)
        report = build(path, skip_bad=True)
        assert (documents_in(report.out), report.skipped, report.empty) == (expected(["one", "two"]), 1, 1)
        assert report.first_skipped[0].startswith(f"{path}, line 2: ")


def test_a_failed_build_keeps_the_last_data_set_and_its_own_finished_work(build, expected, tmp_path):
    build(write_jsonl(tmp_path / "old.jsonl", ["old"]))
    good, bad = write_jsonl(tmp_path / "a.jsonl", TEXTS), write_jsonl(tmp_path / "b.jsonl", ["x"], "body")
    with pytest.raises(InputError, match="Fields found: 'body'"):
        build([good, bad])
    with pytest.raises(InputError, match=r"no text in .*Fields found: 'body'"):
        build(bad, skip_bad=True)
    assert documents_in(tmp_path / "out") == expected(["old"])
    assert build(good).shards_built == 0


def test_wrong_arguments_name_the_cause(build, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["x"])
    for files, cause in [(tmp_path / "b.jsonl", "no file"), (tmp_path, "is a folder"), ([], "at least one")]:
        with pytest.raises(InputError, match=cause):
            build(files)
    with pytest.raises(InputError, match=r"Cannot write .*a\.jsonl"):
        build(path, "a.jsonl")
    with pytest.raises(ConfigError, match=r"is not a tokenizer\.json"):
        build_dataset(path, path, tmp_path / "out")
    with pytest.raises(ConfigError, match="holds no tokenizer files"):
        build_dataset(path, tmp_path, tmp_path / "out")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(InputError, match="not written by rehit"):
        build(path, ".")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("part", ["shards/*", "sources/*", "manifest.json"])
def test_damage_is_detected_and_rebuilt(build, expected, tmp_path, small_shards, damage, part):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(60))
    build(path)
    damage(min((tmp_path / "out").glob(part)))
    if part != "sources/*":
        with pytest.raises(InputError, match="rehit dataset build"):
            TokenDataset(tmp_path / "out")
    assert build(path).shards_built == (part == "shards/*")
    assert documents_in(tmp_path / "out") == expected(sentences(60))


def test_concurrent_builders_do_the_work_once(build, tmp_path, small_shards):
    path, barrier = write_jsonl(tmp_path / "a.jsonl", sentences(300)), threading.Barrier(3)

    def builder(_):
        barrier.wait()
        return build(path)

    with ThreadPoolExecutor(3) as pool:
        built = sorted(report.shards_built for report in pool.map(builder, range(3)))
    assert built == [0, 0, len(list((tmp_path / "out/shards").iterdir()))]


KILLED_AT_THE_FOURTH_SHARD = """
import os, pathlib, signal, sys
from rehit.training import build_dataset
from rehit.training.dataset import writer
writer.SHARD_CHARS, rename = 1500, pathlib.Path.replace
def replace(partial, path):
    if len(os.listdir(path.parent)) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(partial, path)
pathlib.Path.replace = replace
build_dataset(*sys.argv[1:])
"""


def test_a_killed_build_resumes(tokenizer_file, tmp_path, small_shards):
    path, out = write_jsonl(tmp_path / "a.jsonl", sentences(100)), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FOURTH_SHARD, path, tokenizer_file, out])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="no finished data set"):
        TokenDataset(out)
    resumed = build_dataset(path, tokenizer_file, out)
    assert resumed.shards_reused == 3
    assert resumed.fingerprint == build_dataset(path, tokenizer_file, tmp_path / "whole").fingerprint
    assert documents_in(out) == documents_in(tmp_path / "whole")
    assert not list(out.rglob("*.partial"))


def test_the_command_tokenises_as_transformers_does(tmp_path, capsys, monkeypatch):
    from transformers import AutoTokenizer

    # Its tokenizer.json splits digits off, and the class that transformers picks for it does not.
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["a  12 b\n\n3", *TEXTS]
    path = write_jsonl(tmp_path / "a.jsonl", [*texts, 7], "body")
    command = ["dataset", "build", str(path), "--tokenizer", name, "--out", str(tmp_path / "out")]
    main([*command, "--field", "body", "--no-eos", "--skip-bad"])
    assert "Bad rows skipped: 1\n  " in capsys.readouterr().out
    assert documents_in(tmp_path / "out") == AutoTokenizer.from_pretrained(name)(texts).input_ids
    monkeypatch.delattr("rehit.training.dataset.tokenizer._resolve_in_child")
    main([*command, "--field", "body", "--no-eos", "--skip-bad", "--json"])
    assert json.loads(capsys.readouterr().out)["shards_built"] == 0
    with pytest.raises(SystemExit):
        main(command)
    assert "line 1: there is no field 'text'. Fields found: 'body'" in capsys.readouterr().err


def test_a_named_field_is_read_from_json_lines_saved_as_txt(build, expected, tmp_path):
    (tmp_path / "plain.txt").write_text("no fields here\n")
    files = [write_jsonl(tmp_path / "rows.txt", TEXTS, "body"), tmp_path / "plain.txt"]
    assert documents_in(build(files, field="body").out) == expected([*TEXTS, "no fields here"])


def test_a_changed_template_for_tools_is_not_missed(tokenizer, tmp_path, monkeypatch):
    def resolved(path, _):
        return TokenizerSpec(
            "{}", tool_template=(path / "additional_chat_templates/tool_use.jinja").read_text()
        )

    monkeypatch.setattr("rehit.training.dataset.tokenizer._resolve_in_child", resolved)
    for template in ("first", "second"):
        changed = copy.deepcopy(tokenizer)
        changed.chat_template = {"default": "same", "tool_use": template}
        changed.save_pretrained(tmp_path / "tokenizer")
        assert resolve_tokenizer(tmp_path / "tokenizer", Folder(tmp_path))[0].tool_template == template


def test_an_empty_chat_template_does_not_stand_for_the_tokenizers_own(build, tmp_path):
    with pytest.raises(ConfigError, match="chat template is empty"):
        build(write_jsonl(tmp_path / "a.jsonl", TEXTS), chat_template="")
