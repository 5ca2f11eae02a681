import pytest

from rehit.admin.transfer import export_store, import_store
from rehit.core.errors import InputError


@pytest.mark.parametrize("edit", [(b'"input":10', b'"input":"10"'), (b'"version":"m"', b'"version":[]')])
async def test_an_edit_that_would_fail_a_hit_is_refused(rig, tmp_path, edit):
    await rig.start().ask()
    path = tmp_path / "export.jsonl"
    with path.open("wb") as file:
        export_store(rig.store, file)
    assert import_store(rig.store, path)["already_there"] == 1
    path.write_bytes(path.read_bytes().replace(*edit))
    with pytest.raises(InputError, match="not an entry"):
        import_store(rig.store, path)
