"""A judge model: it says whether a stored answer answers a new question."""

import logging
from dataclasses import dataclass

from rehit.core.bounded import BoundedMap
from rehit.core.counters import Counters
from rehit.core.prices import Price, Usage
from rehit.pipeline.exchange import Call, Upstream
from rehit.protocols.conversation import Conversation
from rehit.semantic.judging.account import JudgeAccount
from rehit.semantic.judging.prompt import prompt_for, verdict_in
from rehit.semantic.options import SemanticOptions, upstream_model
from rehit.semantic.upstream_calls import UpstreamCalls

log = logging.getLogger("rehit")

BACKGROUND_SECONDS = 60.0

_MAX_ACCOUNTS = 10_000
_USUAL_PRICE = Price(input=1, output=4)  # providers charge about four times as much for a token of output
_CHARACTERS_A_TOKEN = 4


class ModelJudges:
    """Hands out the judge for each request, and keeps an account for each tenant and model."""

    def __init__(self, options: SemanticOptions, upstream_calls: UpstreamCalls, counters: Counters) -> None:
        self._options, self._upstream_calls, self._counters = options, upstream_calls, counters
        self._accounts = BoundedMap[tuple[str, str], JudgeAccount](_MAX_ACCOUNTS)

    def for_call(self, call: Call, upstream: Upstream, conversation: Conversation) -> "ModelJudge":
        assert call.query is not None
        own, key = call.query.model, (call.scope.tenant, call.query.model)
        account = self._accounts[key] = self._accounts.get(key) or JudgeAccount(self._options.judge_false_yes)
        model = upstream_model(self._options.judge) or own
        own_price, price = map(self._upstream_calls.prices.price, (own, model))
        prices = (own_price, price) if own_price and price else (_USUAL_PRICE, _USUAL_PRICE)
        return ModelJudge(
            model, account, call, upstream, conversation, *prices, self._upstream_calls, self._counters
        )


@dataclass
class ModelJudge:
    """Asks the judge model on behalf of one request, through that request's API and with its credentials."""

    model: str
    account: JudgeAccount
    _call: Call
    _upstream: Upstream
    _conversation: Conversation
    _answer_price: Price
    _price: Price
    _upstream_calls: UpstreamCalls
    _counters: Counters

    async def ask(
        self, question: str, answer: str, seconds: float = BACKGROUND_SECONDS, *, must_pay: bool = True
    ) -> bool | None:
        """Whether the answer answers the question. None if no clear verdict came within `seconds`."""
        prompt, verdict = prompt_for(question, answer, self._conversation), None
        self._counters.add("semantic_judge_calls")
        try:
            reply, usage = await self._upstream_calls.ask(
                self._call, self._upstream, self.model, prompt, seconds
            )
        except TimeoutError:
            cause = f"{self.model} took over {seconds:.0f} s"
        except Exception as error:
            cause = str(error) or type(error).__name__
        else:
            if must_pay:
                self.account.earn(-self._price.of(usage or _estimated(prompt, reply)))
            cause, verdict = f"{self.model} did not reply with a plain yes or no", verdict_in(reply)
        if verdict is not None:
            self.account.note_verdict()
            return verdict
        if not self.account.failure:
            log.warning("The judge failed: %s", cause)
        self.account.note_failure(cause)
        self._counters.add("semantic_failures", part="judge")
        return None

    def cost_of_answer(self, usage: Usage | None, text: str) -> float:
        return self._answer_price.of(usage or _estimated(self._call.request.body, text))


def _estimated(prompt: str | bytes, reply: str) -> Usage:
    """A stream need not report its usage."""
    return Usage(len(prompt) // _CHARACTERS_A_TOKEN, len(reply) // _CHARACTERS_A_TOKEN + 1)
