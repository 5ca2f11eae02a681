"""pandas, polars and Arrow values as simpler data, and back. Keys and stored results share these forms.

A pandas value is taken apart by column, so it needs no Arrow and its objects keep their types.
"""

import io
import sys
from typing import Any

from blake3 import blake3

_KINDS = {
    "pandas": ("DataFrame", "Series", "Index", "Categorical", "Timestamp", "Timedelta", "Period", "Interval"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch", "ChunkedArray", "Array"),
}


def table_kind(value: Any) -> tuple[str, str] | None:
    """The package and the name of the value's type, or None if it is of no type known here."""
    package = type(value).__module__.partition(".")[0]
    if package not in _KINDS:
        return None
    module = sys.modules[package]
    if package == "pandas" and (value is module.NA or value is module.NaT):
        return package, "NA" if value is module.NA else "NaT"
    return next(
        ((package, name) for name in _KINDS[package] if isinstance(value, getattr(module, name))), None
    )


def describe_table(value: Any) -> Any:
    """What stands for the value in a key, or None."""
    return table_kind(value) and _compact(table_state(value))


def _compact(state: Any) -> Any:
    """The state, with arrays and nested pandas values spelt out so that `repr` shows all of it."""
    if type(state) is list:
        return state if set(map(type, state)) <= {str, float, int} else list(map(_compact, state))
    if type(state) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return str(state.dtype), blake3(state.tobytes()).digest()
    return describe_table(state) or state


def table_state(value: Any) -> list[Any]:
    package, name = table_kind(value) or ("", "")
    state = {"pandas": _pandas_state, "polars": _polars_state, "pyarrow": _arrow_state}[package]
    return [package, name, state(sys.modules[package], name, value)]


def build_table(stored: list[Any]) -> Any:
    package, name, state = stored
    build = {"pandas": _pandas_value, "polars": _polars_value, "pyarrow": _arrow_value}[package]
    return build(__import__(package), name, state)


def _polars_state(polars: Any, name: str, value: Any) -> bytes:
    frame = value.to_frame() if name == "Series" else value
    if polars.Object in frame.dtypes:
        raise TypeError("a polars column holds Python objects")
    # The newer layout of text would also hold what a slice has cut off.
    return bytes(frame.rechunk().write_ipc(None, compat_level=polars.CompatLevel.oldest()).getvalue())


def _polars_value(polars: Any, name: str, data: bytes) -> Any:
    frame = polars.read_ipc(io.BytesIO(data))
    return frame.to_series() if name == "Series" else frame


def _arrow_state(arrow: Any, name: str, value: Any) -> bytes:
    table = arrow.table({"": value} if name.endswith("Array") else value).combine_chunks()
    with arrow.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def _arrow_value(arrow: Any, name: str, data: bytes) -> Any:
    table = arrow.ipc.open_stream(data).read_all()
    if name == "RecordBatch":
        return arrow.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
    return table if name == "Table" else table[0].combine_chunks() if name == "Array" else table[0]


def _pandas_state(pandas: Any, name: str, value: Any) -> Any:
    match name:
        case "DataFrame":
            columns = [_column_state(pandas, column) for _, column in value.items()]
            return [columns, value.columns, value.index, value.attrs]
        case "Series":
            return [_column_state(pandas, value), value.name, value.index, value.attrs]
        case "Index" if isinstance(value, pandas.MultiIndex):
            return ["levels", [list(value.levels), list(value.codes)], list(value.names)]
        case "Index" if isinstance(value, pandas.RangeIndex):
            return ["range", range(value.start, value.stop, value.step), value.name]
        case "Index":
            step = None if isinstance(value, pandas.PeriodIndex) else getattr(value, "freqstr", None)
            return ["column", [_column_state(pandas, value), step], value.name]
        case "Categorical":
            return [value.codes, value.categories, value.ordered]
        case "Timestamp" | "Timedelta":
            return [value.to_numpy(), getattr(value, "tzinfo", None)]
        case "Period":
            return [value.ordinal, value.freqstr]
        case "Interval":
            return [value.left, value.right, value.closed]
    return None


def _pandas_value(pandas: Any, name: str, state: Any) -> Any:
    match name, state:
        case "DataFrame", [columns, names, index, attributes]:
            value = pandas.DataFrame({number: _column(pandas, each) for number, each in enumerate(columns)})
            value = value if columns else pandas.DataFrame(index=index)
            value.columns, value.index, value.attrs = names, index, attributes
        case "Series", [column, label, index, attributes]:
            value = _column(pandas, column)
            value.name, value.index, value.attrs = label, index, attributes
        case "Index", ["levels", [levels, codes], names]:
            value = pandas.MultiIndex(levels, codes, names=names)
        case "Index", ["range", numbers, label]:
            value = pandas.RangeIndex.from_range(numbers, name=label)
        case "Index", ["column", [column, step], label]:
            values = _column(pandas, column)
            value = pandas.Index(values, dtype=values.dtype, tupleize_cols=False)
            value = value if step is None else type(value)(value, freq=step)
            value.name = label
        case "Categorical", [codes, categories, is_ordered]:
            value = pandas.Categorical.from_codes(codes, categories, is_ordered)
        case "Timestamp" | "Timedelta", [moment, zone]:
            value = getattr(pandas, name)(moment)
            value = value if zone is None else value.tz_localize("UTC").tz_convert(zone)
        case "Period", [ordinal, step]:
            value = pandas.Period(ordinal=ordinal, freq=step)
        case "Interval", _:
            value = pandas.Interval(*state)
        case _:
            value = {"NA": pandas.NA, "NaT": pandas.NaT}[name]
    return value


def _column_state(pandas: Any, column: Any) -> list[Any]:
    dtype = column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return ["values", column.array, None]
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return ["zoned", column.array.tz_convert(None).to_numpy(), dtype.tz]
    if isinstance(dtype, pandas.ArrowDtype):
        return ["arrow", sys.modules["pyarrow"].chunked_array(column.array.__arrow_array__()), None]
    if isinstance(dtype, sys.modules["numpy"].dtype) and not dtype.hasobject:
        return ["values", column.to_numpy(), None]
    names = (str(dtype), f"{dtype}[{getattr(dtype, 'storage', '')}]")
    for name in names:
        if dtype == name and pandas.api.types.pandas_dtype(name) == dtype:
            return ["items", column.to_numpy(object).tolist(), name]
    raise TypeError(f"a pandas column has dtype {dtype}")


def _column(pandas: Any, state: list[Any]) -> Any:
    form, values, detail = state
    if form == "zoned":
        return pandas.Series(values).dt.tz_localize("UTC").dt.tz_convert(detail)
    if form == "arrow":
        return pandas.Series(pandas.arrays.ArrowExtensionArray(values))
    return pandas.Series(values, dtype=detail)
