"""One sequence's page table, and the chained hashes that identify its pages."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from rehit.core.entry import INTERNAL_TAG, Layer, Scope
from rehit.core.keys import derive_key
from rehit.engine.pages.index import PrefixNode
from rehit.engine.pages.layout import PAGE_TOKENS
from rehit.engine.pages.pool import Page

# The operator's own documents are the one thing that tenants share.
PUBLIC = Scope(tenant=f"{INTERNAL_TAG}context")


@dataclass(frozen=True, slots=True)
class Origin:
    """The request that a sequence belongs to."""

    scope: Scope
    began_at: float
    num_public: int = 0  # leading pages that hold only the operator's documents
    salt: str = ""  # the request's `cache_salt`

    def scope_of(self, index: int) -> Scope:
        return PUBLIC if index < self.num_public else self.scope


@dataclass(eq=False, slots=True)
class PageTable:
    """Maps one sequence's tokens to pages."""

    origin: Origin
    root_key: str  # a hash of the weights and the page format
    token_ids: list[int]  # the sequence's own list, which grows
    pages: list[Page] = field(default_factory=list)
    length: int = 0  # tokens stored
    num_pruned: int = 0  # tokens that pruning dropped; pruned pages are lossy and never shared
    num_offered: int = 0  # full pages that came from the prefix cache or have been offered to it
    _keys: list[str] = field(default_factory=list)

    @property
    def position(self) -> int:
        """The position of the next token to compute."""
        return self.length + self.num_pruned

    def page_tokens(self, index: int, stop: int | None = None) -> tuple[int, ...]:
        end = (index + 1) * PAGE_TOKENS
        return tuple(self.token_ids[index * PAGE_TOKENS : end if stop is None else min(end, stop)])

    def node_at(self, index: int) -> PrefixNode:
        origin, parent_key = self.origin, self.key(index - 1) if index else self.root_key
        if origin.salt and index == origin.num_public:  # later pages inherit it through their parents
            parent_key = derive_key(Layer.KV, "", "", "salt", parent_key, origin.salt)
        scope = origin.scope_of(index)
        return PrefixNode(scope.tenant, scope.namespace, parent_key)

    def key(self, index: int) -> str:
        """The key of a full page: a hash of every token up to the page's end."""
        while (known := len(self._keys)) <= index:
            self._keys.append(page_key(self.node_at(known), self.page_tokens(known)))
        return self._keys[index]


def page_key(node: PrefixNode, token_ids: Sequence[int]) -> str:
    return derive_key(Layer.KV, *node, array("I", token_ids).tobytes())


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
