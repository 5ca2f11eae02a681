"""Tables, plain objects, SDK replies and generators, as arguments and as results."""

import datetime
import decimal
import inspect

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rehit

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")


def frames():
    days = pd.date_range("2026-03-28", periods=2, tz="Europe/Paris", name="day")
    frame = pd.DataFrame(
        {
            "number": [1.5, np.nan],
            "text": ["a", None],
            "string": pd.array(["a", None], "string[python]"),
            "object": [{"a": (1,)}, decimal.Decimal(1)],
            "lists": [[1, 2], [3, 4]],
            "texts as objects": pd.Series(["a", "b"], dtype=object),
            "nullable": pd.array([1, None], "Int8"),
            "category": pd.Categorical(["b", None], ["b", "a"], ordered=True),
            "bins": pd.cut([1, 5], [0, 2, 9]),
            "day": days,
            "span": pd.to_timedelta([1, None], "h"),
            "month": pd.period_range("2026-01", periods=2, freq="M"),
            "arrow": pd.array([[1], None], pd.ArrowDtype(pa.list_(pa.int8()))),
            7: [True, False],
        }
    )
    frame.attrs["source"] = "test"
    grouped = (
        pd.DataFrame({"a": [1, 1], "b": ["x", "y"], "c": [1, 2]}).groupby(["a", "b"]).agg(["sum", "max"])
    )
    twins = pd.DataFrame([[1, "a"]], columns=["x", "x"])
    return [frame, frame.set_axis(days), frame[:0], frame[[]], grouped, twins, pd.DataFrame()]


def tables():
    columns = {"text": ["a long text, not held in line", None], "day": [datetime.date(2026, 1, 1), None]}
    polars = pl.DataFrame(columns | {"list": [[1], []]}).with_columns(kind=pl.lit("a", pl.Categorical))
    arrow = pa.table(columns)
    return [
        polars,
        polars[1:],
        polars["text"],
        arrow,
        arrow[1:],
        arrow.to_batches()[0],
        arrow[0],
        pa.array([1]),
    ]


def test_pandas_values_are_keys_and_come_back_the_same(cache):
    same = cache.memoize(lambda value: value)
    for first, again in zip(frames(), frames(), strict=True):
        same(first)
        pd.testing.assert_frame_equal(back := same(again), first, check_index_type=True, check_freq=True)
        assert back.attrs == first.attrs and back is not again
    frame = frames()[0]
    for series in (frame["day"], frame.iloc[0], frame["category"].value_counts()):
        same(series)
        pd.testing.assert_series_equal(same(series), series)
    assert cache.stats()["hits"] == cache.stats()["misses"] == 10


def test_polars_and_arrow_values_are_keys_and_come_back_the_same(cache):
    same = cache.memoize(lambda value: value)
    for first, again in zip(tables(), tables(), strict=True):
        same(first)
        assert (
            type(back := same(again)) is type(first)
            and back.equals(first)
            and repr(back)[60:] == repr(first)[60:]
        )
    assert cache.stats()["hits"] == cache.stats()["misses"] == 8


@pytest.mark.parametrize("rows", [3, 3000])
def test_a_table_that_is_changed_in_place_counts_anew(cache, rows):
    frame, other = pd.DataFrame({"x": np.zeros(rows)}), pl.DataFrame({"x": np.zeros(rows)})
    captured, given = cache.memoize(lambda: frame.x.sum() + other["x"].sum()), cache.memoize(pd.DataFrame.sum)
    assert captured() == given(frame).x == 0
    frame.loc[0, "x"] = 1
    assert captured() == given(frame).x == 1
    other[0, "x"] = 2
    assert captured() == captured() == 3 and cache.stats()["hits"] == 1


SCRIPT = """
    class Report:
        def __init__(self, title):
            self.title, self.parts = title, [Part()]

    class Part:
        __slots__ = ()

    @cache.memoize
    def ask(url):
        import openai, pydantic
        from langchain_core.messages import AIMessage

        print("computed")
        client = openai.OpenAI(base_url=url, api_key="sk-one")
        reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        return reply, AIMessage("Hi", tool_calls=[{"name": "f", "args": {}, "id": "1"}]), Report("a")

    reply, message, report = ask(sys.argv[1])
    print(type(reply).__name__, reply.id, message.tool_calls[0]["name"], report.title)
    print(type(report.parts[0]) is Part)
"""


def test_replies_messages_and_plain_objects_come_back_in_a_new_process(run_script, provider):
    computed, *first = run_script(SCRIPT, provider.url + "/v1")
    assert (computed, first[0], first[2:]) == ("computed", "ChatCompletion", ["f", "a", "True"])
    assert run_script(SCRIPT, provider.url + "/v1") == first


def test_a_parsed_reply_comes_back_with_its_type_argument(cache, provider):
    import openai
    import pydantic

    class Verdict(pydantic.BaseModel):
        text: str

    client = openai.OpenAI(base_url=provider.url + "/v1", api_key="sk-one")
    provider.answer = lambda _: '{"text": "fine"}'

    def parse():
        messages = [{"role": "user", "content": "Hi"}]
        return (
            client.chat.completions.parse(model="m", messages=messages, response_format=Verdict),
            client.responses.parse(model="m", input="Hi", text_format=Verdict),
        )

    first, again = cache.memoize(parse)(), cache.memoize(parse)()
    assert again == first and list(map(type, again)) == list(map(type, first)) and len(provider.calls) == 2
    assert type(again[0].choices[0].message.parsed) is type(again[1].output_parsed) is Verdict


def test_subclasses_of_texts_and_containers_come_back(cache):
    from langchain_core.messages import AIMessage

    class Ranking(list):
        def __init__(self, query):
            super().__init__(query.split())
            self.query = query

    rank = cache.memoize(lambda: (AIMessage("Hi").text, Ranking("a b")))
    first, again = rank(), rank()
    assert first == again and list(map(type, first)) == list(map(type, again)) and again[1].query == "a b"
    assert cache.stats()["hits"] == 1


def test_a_generator_is_lazy_and_is_stored_once_it_is_exhausted(cache):
    made = []

    @cache.memoize
    def rows(count):
        for number in range(count):
            made.append(number)
            yield [number]
        return "done"

    def whole():
        yield (yield from rows(2))

    assert inspect.isgeneratorfunction(rows) and next(rows(2)) == [0] and made == [0]
    for row in rows(2):
        row.append("changed by the caller")
    assert list(whole()) == [[0], [1], "done"] and made == [0, 0, 1]


def test_a_generator_that_fails_or_is_steered_is_not_stored(cache):
    @cache.memoize
    def fragile():
        try:
            yield 1
        except KeyError:
            yield 2
        else:
            raise OSError

    @cache.memoize
    def echo():
        yield (yield)

    with pytest.raises(OSError):
        list(fragile())
    steered = fragile()
    assert (next(steered), steered.throw(KeyError()), list(steered)) == (1, 2, [])
    with pytest.warns(rehit.CacheWarning, match="send"):
        list(echo()), next(echoing := echo())
    assert echoing.send(5) == 5 and cache.stats()["entries"] == 0


def test_a_value_that_the_reader_changes_between_items_spoils_no_key(cache):
    config = {"word": "a"}
    words = cache.memoize(lambda: (config["word"] for _ in range(2)))
    for _ in words():
        config["word"] = "b"
    config["word"] = "a"
    assert list(words()) == list(words()) == ["a", "a"] and cache.stats()["hits"] == 1


async def test_an_async_generator(cache):
    calls = []

    @cache.memoize(validate=lambda words: len(words) > 1)
    async def words(text):
        calls.append(text)
        for word in text.split():
            yield word

    partly = words("a b")
    assert inspect.isasyncgenfunction(words) and await anext(partly) == "a"
    await partly.aclose()
    for text in ("a b", "a b", "c", "c"):
        assert [word async for word in words(text)] == text.split()
    assert [word async for word in words.refresh("a b")] == ["a", "b"]
    assert calls == ["a b", "a b", "c", "c", "a b"]
