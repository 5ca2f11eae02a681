import random
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rehit
from rehit.library.vectors.chunks import cut


def vector_of(item):
    return np.random.default_rng(zlib.crc32(repr(item).encode())).standard_normal(8, np.float32)


class Model:
    def __init__(self):
        self.batches = []

    def __call__(self, items, scale=1, batch_size=None):
        self.batches.append(items)
        return np.stack([vector_of(item) for item in items]) * scale


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def embed(cache, model):
    return cache.embedder(model, model="toy")


def test_only_missing_items_reach_the_model_once_each(embed, model, cache):
    assert np.array_equal(embed("B"), vector_of("B"))
    vectors = embed(["A", "B", "C", "A"])
    assert model.batches == [["B"], ["A", "C"]]
    assert np.array_equal(vectors, [vector_of(text) for text in "ABCA"]) and vectors.dtype == np.float32
    vectors[:] = 0
    assert embed(np.array(["A"])).any() and len(embed([])) == 0 and len(model.batches) == 2
    assert cache.purge(model="toy") == 3


def test_model_role_options_and_token_ids_each_count(cache, embed, model):
    embed(["A"]), embed(["A"], batch_size=4), embed(["A"], scale=2), embed([b"A"])
    cache.embedder(model, model="other")(["A"]), cache.embedder(model, model="toy", role="query")(["A"])
    assert len(model.batches) == 5
    assert len(embed([[1, 2, 3]])) == 1 and len(embed([[1], [2], [3]])) == 3 and len(model.batches) == 7


@pytest.mark.parametrize(
    "row",
    [[0.1, 0.2], [0.5, 0.25], np.int8([1, -2]), np.float16([1, 2]), np.uint8([255]), np.uint64([2**63])],
)
def test_vectors_come_back_bit_for_bit(cache, row):
    embed = cache.embedder(lambda texts: [row] * len(texts), model="fixed")
    for vector in (embed("a"), embed(["b", "a"])[1]):
        assert vector.dtype == np.asarray(row).dtype and np.array_equal(vector, row)


@pytest.mark.parametrize("reply", [[[1.0]], [[1.0], [1.0, 2.0]], None, ["a", "b"], np.zeros((2, 2, 2))])
def test_a_reply_without_one_vector_for_each_item_is_an_error_and_stores_nothing(cache, reply):
    with pytest.raises(rehit.InputError, match="the embedding function"):
        cache.embedder(lambda texts: reply, model="broken")(["a", "b"])
    assert cache.stats()["entries"] == 0


def test_unsound_vectors_are_not_kept(cache):
    with pytest.warns(rehit.CacheWarning, match="NaN"):
        cache.embedder(lambda texts: [[float("nan")], [1.0]], model="m")(["a", "b"])
    assert cache.stats()["entries"] == 1
    with pytest.warns(rehit.CacheWarning, match="name of its own"):
        assert cache.embedder(lambda texts: [[1.0] * 3 for _ in texts], model="m")(["a", "b"]).shape == (2, 3)


def test_media_are_keyed_on_their_content(cache, model, embed, tmp_path):
    for name, content in (("a.wav", b"one"), ("b.wav", b"one"), ("a.wav", b"two")):
        (tmp_path / name).write_bytes(content)
        embed([tmp_path / name])
    for colour in ("red", "blue", "red"):
        embed([Image.new("RGB", (4, 4), colour), np.asarray(Image.new("RGB", (4, 4), colour))])
    assert [len(batch) for batch in model.batches] == [1, 1, 2, 2]
    with pytest.raises(rehit.InputError, match="item 1 has no stable key"):
        embed(["a", object()])


def test_a_vector_is_not_kept_if_its_file_was_edited_meanwhile(cache, tmp_path):
    file, edits = tmp_path / "clip", ["22"]

    def read(files):
        if edits:
            file.write_text(edits.pop())
        return [[int(each.read_text())] for each in files]

    for expected in (22, 1):
        file.write_text("1")
        assert cache.embedder(read, model="m")(file) == [expected]


async def test_an_async_function_shares_the_entries(cache, embed, model, tmp_path):
    async def remote(texts):
        return model(texts).tolist()

    embed(["A"])
    aembed = cache.embedder(remote, model="toy")
    assert np.array_equal(await aembed(["A", "B"]), [vector_of("A"), vector_of("B")])
    (tmp_path / "notes.md").write_text("B")  # beside the store, whose files are not documents
    assert [chunk.text for chunk in (await aembed.sync(tmp_path)).added] == ["B"]
    assert (await aembed.profile("user", ["A", "B"])).shape == (8,) and model.batches == [["A"], ["B"]]


def test_a_sentence_transformer_is_known_by_its_weights_and_settings(cache):
    from sentence_transformers import SentenceTransformer

    network = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    network.prompts = {"query": "query: ", "document": ""}
    texts = ["Where is my card?", "The fee is two pounds."]
    embed = cache.embedder(network)
    assert np.allclose(embed(texts), network.encode(texts), atol=1e-5)
    cache.embedder(network)(texts)
    assert (cache.stats()["hits"], cache.stats()["misses"]) == (2, 2)
    assert np.allclose(cache.embedder(network, role="query")(texts), network.encode_query(texts), atol=1e-5)
    network.max_seq_length = 4
    assert np.allclose(embed(texts), network.encode(texts), atol=1e-5)
    next(network.parameters()).data.mul_(0.5)
    assert np.allclose(embed(texts), network.encode(texts), atol=1e-5)
    for batch in (texts, [*texts, "A third."]):
        with pytest.warns(rehit.CacheWarning, match="rest of its batch"):
            assert np.array_equal(embed(batch, precision="int8"), network.encode(batch, precision="int8"))
    assert cache.stats()["hits"] == 2


def prose(seed, separator, count=150):
    rng = random.Random(seed)
    words = [f"w{number}" for number in range(500)]
    return separator.join(" ".join(rng.choices(words, k=rng.randint(5, 40))) + "." for _ in range(count))


@given(st.text("ab \n.é", max_size=400), st.integers(16, 60))
def test_chunks_are_bounded_and_lose_only_blank_space(text, max_chars):
    chunks = cut(text, max_chars)
    assert all(len(chunk) <= max_chars and text.startswith(chunk, offset) for offset, chunk in chunks)
    assert "".join("".join(chunk for _, chunk in chunks).split()) == "".join(text.split())


@pytest.mark.parametrize("separator", ["\n\n", "\n", " ", "\n\ndef "])
@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_an_insertion_changes_only_the_chunks_around_it(separator, share):
    text = prose(1, separator)
    offset = int(len(text) * share)
    before, after = (
        {chunk for _, chunk in cut(version, 600)}
        for version in (text, text[:offset] + "Some new words go here. " + text[offset:])
    )
    assert len(before) > 25 and 1 <= len(after - before) <= 3


def test_sync_embeds_what_changed_and_reports_what_vanished(embed, model, tmp_path):
    docs = tmp_path / "docs"
    (docs / "deep").mkdir(parents=True)
    (docs / "a.md").write_text(prose(1, "\n\n"))
    (docs / "deep" / "b.py").write_text("\n\ndef f():\n    return 1\n")
    (docs / ".env").write_text("SECRET=1")
    (docs / "logo.png").write_bytes(b"\x89PNG\0\0")
    first = embed.sync(docs)
    assert first.is_first and first.added == first.chunks and list(first.skipped) == ["logo.png"]
    assert (first.chunks[-1].path, first.chunks[-1].line) == ("deep/b.py", 3)
    assert all(np.array_equal(chunk.vector, vector_of(chunk.text)) for chunk in first.chunks)

    model.batches.clear()
    (docs / "a.md").write_text("Preface.\n\n" + prose(1, "\n\n"))
    (docs / "deep" / "b.py").rename(docs / "c.py")
    second = embed.sync(docs)
    assert len(model.batches[0]) <= 2 and not second.is_first and second.version != first.version
    index = {chunk.id for chunk in first.chunks} - set(second.removed) | {chunk.id for chunk in second.added}
    assert index == {chunk.id for chunk in second.chunks} and first.chunks[-1].id in second.removed

    third = embed.sync(docs)
    assert (third.added, third.removed, third.version) == ([], [], second.version)
    assert {chunk.path for chunk in embed.sync(docs, "**/*.PY").chunks} == {"c.py"}
    with pytest.raises(rehit.InputError, match="is not a folder"):
        embed.sync(docs / "absent")


def test_two_stars_stand_for_whole_folders(embed, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("test_a.py", "latest_b.py", "deep/test_c.py"):
        (tmp_path / name).write_text(name)
    assert [chunk.path for chunk in embed.sync(tmp_path, "**/test_*.py").chunks] == [
        "test_a.py",
        "deep/test_c.py",
    ]


def test_the_record_of_a_sync_takes_on_new_tags(cache, model, embed, tmp_path):
    (tmp_path / "a.txt").write_text("A")
    embed.sync(tmp_path), cache.embedder(model, model="toy", tags=["later"]).sync(tmp_path)
    assert cache.purge(tag="later") == 2 and embed.sync(tmp_path).is_first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_another_way_has_not_changed(embed, tmp_path, encoding):
    text = "Café\n\n" + prose(2, "\n\n", 20)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    embed.sync(tmp_path, "*.txt")
    (tmp_path / "a.txt").write_text(text, encoding, newline="\r\n")
    again = embed.sync(tmp_path, "*.txt")
    assert again.chunks and (again.added, again.removed) == ([], [])


def test_a_file_that_turns_unreadable_has_not_vanished(embed, tmp_path):
    (tmp_path / "a.txt").write_text("Cafe")
    (chunk,) = embed.sync(tmp_path, "*.txt").chunks
    (tmp_path / "a.txt").write_bytes(b"Caf\xe9")
    damaged = embed.sync(tmp_path, "*.txt")
    assert damaged.removed == [] and "UTF-8" in damaged.skipped["a.txt"]
    (tmp_path / "a.txt").unlink()
    assert embed.sync(tmp_path, "*.txt").removed == [chunk.id]


def test_a_profile_folds_in_new_messages_and_is_rebuilt_after_a_deletion(cache, embed):
    def expected(history):
        total = 0
        for message in history:
            total = 0.5 * total + vector_of(message) / np.linalg.norm(vector_of(message))
        return total / np.linalg.norm(total)

    for history, looked_up in (("ab", 2), ("abcd", 4), ("abcd", 4), ("acd", 7), ("ac", 9)):
        assert np.allclose(embed.profile("user-1", list(history), decay=0.5), expected(history), atol=1e-6)
        assert cache.stats()["requests"] == looked_up
    with pytest.raises(rehit.InputError, match="one message or more"):
        embed.profile("user-1", [])
    with pytest.raises(rehit.InputError, match="user has no stable key"):
        embed.profile(object(), ["a"])


def test_a_profile_of_another_length_is_rebuilt(cache):
    cache.embedder(lambda texts: np.ones((len(texts), 8)), model="toy").profile("user-1", ["a"])
    with pytest.warns(rehit.CacheWarning, match="name of its own"):
        shorter = cache.embedder(lambda texts: np.ones((len(texts), 3)), model="toy")
        assert shorter.profile("user-1", ["a", "b"]).shape == (3,)


def test_a_model_name_does_not_stand_for_captured_values(cache):
    weights = np.ones(2)

    def embedder(dimensions):
        return cache.embedder(lambda texts: [weights[:dimensions] for _ in texts], model="m")

    assert [embedder(dimensions)("a").tolist() for dimensions in (1, 2)] == [[1], [1, 1]]
    embed = embedder(2)
    weights *= 2
    assert embed("a").tolist() == [2, 2]


@pytest.mark.parametrize("asks_the_index", [True, False])
def test_an_index_follows_a_change_of_model_and_back(cache, tmp_path, asks_the_index):
    def embedder(scale):
        return cache.embedder(lambda texts: [[scale]] * len(texts), model=f"model {scale}")

    index = {}
    (tmp_path / "a.md").write_text("A")
    for step, scale in enumerate((1, 2, 1, 1)):
        (tmp_path / "b.md").write_text(f"B{step}")
        corpus = embedder(scale).sync(tmp_path, "*.md", have=index if asks_the_index else None)
        index = {id: item for id, item in index.items() if id not in corpus.removed}
        index |= {chunk.id: (chunk.text, *chunk.vector) for chunk in corpus.added}
        assert sorted(index.values()) == [("A", scale), (f"B{step}", scale)]
    assert len(corpus.added) == len(corpus.removed) == 1 and not corpus.is_first


def test_the_next_sync_mends_an_update_that_failed(embed, tmp_path):
    (tmp_path / "a.md").write_text("Old")
    index = [chunk.id for chunk in embed.sync(tmp_path, "*.md", have=[]).added]
    (tmp_path / "a.md").write_text("New")
    for _ in range(2):
        corpus = embed.sync(tmp_path, "*.md", have=iter(index))
        assert ([chunk.text for chunk in corpus.added], corpus.removed, corpus.is_first) == (
            ["New"],
            index,
            False,
        )
    with pytest.raises(rehit.InputError, match="have takes the ids"):
        embed.sync(tmp_path, have=[1])
