"""Why a request was not answered from the cache. The values appear in `Cache-Status` and in stored counts."""

from enum import StrEnum


class Reason(StrEnum):
    # The look-up found nothing that it may serve.
    ABSENT = "absent"
    EXPIRED = "expired"
    TOO_OLD = "too-old"
    NO_CACHE = "no-cache"
    FORM = "form"
    RETIRED = "retired"
    CREDENTIAL = "credential"
    TAGS = "tags"
    UNREADABLE = "unreadable"
    STORE_ERROR = "store-error"
    END_USER = "end-user"
    HEADER = "header"
    PARTIAL = "partial"
    COLLAPSED = "collapsed"
    ONLY_IF_CACHED = "only-if-cached"

    # The semantic cache declined.
    LEARNING = "learning"
    DISSIMILAR = "dissimilar"
    GUARDED = "guarded"
    RISKY = "risky"
    REJECTED = "rejected"
    UNPROFITABLE = "unprofitable"
    AUDIT = "audit"
    TOO_LONG = "too-long"
    UNKNOWN_SCRIPT = "unknown-script"
    EMBEDDER_ERROR = "embedder-error"
    JUDGE_ERROR = "judge-error"

    # The request is never cached.
    ROUTE = "route"
    RULE = "rule"
    SAMPLED = "sampled"
    REMOTE_CONTENT = "remote-content"
    STATEFUL = "stateful"
    HOSTED_TOOL = "hosted-tool"
    PREWARM = "prewarm"
    UNUSUAL = "unusual"
    ENCODED = "encoded"
    TOO_LARGE = "too-large"
    SHADOW_HIT = "shadow-hit"
    SHADOW_MISS = "shadow-miss"

    # The reply is delivered and not stored.
    ERROR = "error"
    EMPTY = "empty"
    UNFINISHED = "unfinished"
    MALFORMED = "malformed"
    UNUSABLE = "unusable"
    CUT = "cut"
