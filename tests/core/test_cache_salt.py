from rehit.core.cache_salt import scope_of, vllm_fields
from rehit.core.entry import Scope

SECRET = b"s" * 32


def salt_of(scope, **body):
    return vllm_fields(SECRET, scope, body)["cache_salt"]


def test_a_salt_stands_for_the_tenant_the_namespace_and_the_clients_own_salt():
    salts = [
        salt_of(Scope("a")),
        salt_of(Scope("b")),
        salt_of(Scope("a", "n")),
        salt_of(Scope("a"), cache_salt="x"),
    ]
    assert len(set(salts)) == 4 and salt_of(Scope("a", tags=("t",), ttl_seconds=5)) == salts[0]
    assert all(len(salt) <= 128 and not set(salt) & set("@/\\") for salt in salts)


def test_only_the_same_secret_recovers_the_scope():
    scope = Scope("group:ü", "docs", ("a b", "c"), may_store=False, ttl_seconds=60)
    salt, arguments = vllm_fields(SECRET, scope, {"vllm_xargs": {"own": 1}}).values()
    assert scope_of(SECRET, salt, arguments) == scope and arguments["own"] == 1
    assert scope_of(b"t" * 32, salt, arguments) is None
    assert scope_of(SECRET, salt, None) is None
    assert scope_of(SECRET, salt_of(Scope("other")), arguments) is None
    assert scope_of(SECRET, "a client's own", None) == scope_of(SECRET, None, None) == Scope()
