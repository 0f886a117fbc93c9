"""A tool gets the arguments that were checked and shown, and `when` waives only what it can see."""

from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from guildry import LLM, Decision, Runner
from guildry.testing import ScriptedModel, tool_call


class Line(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    item: str = Field(validation_alias="sku")
    count: int = 1


async def call(function, approval=True, **arguments):
    """What the approver was shown, and what the model was told."""
    shown = []
    llm = LLM.standalone("openai/gpt-4o", tools=[{"function": function, "approval": approval}])

    def approver(request):
        shown.append(request.arguments)
        return Decision.approve()

    runner = Runner.builder().with_name("r").with_runnable(llm.chat).with_approver(approver).build()
    with ScriptedModel(tool_call(function.__name__, **arguments), "done") as model:
        await runner.execute("go")
    return shown, model.prompts[-1]


async def test_a_conversion_happens_once():
    def pay(amount: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]):
        return amount

    assert await call(pay, amount=5) == ([{"amount": 500}], "500")


async def test_defaults_of_every_spelling_reach_the_tool():
    made = Field(default_factory=list)

    def find(text: str, limit: int = None, page: int = Field(5, gt=0), tags: list = made):  # noqa: RUF013
        return [text, limit, page, tags]

    shown, told = await call(find, text="a")
    assert (shown, told) == ([{"text": "a", "limit": None, "page": 5}], '["a", null, 5, []]')
    assert "greater than 0" in (await call(find, text="a", page=0))[1]


async def test_a_secret_reaches_the_tool_and_not_the_approver():
    def log_in(password: SecretStr):
        return password.get_secret_value()[::-1]

    assert await call(log_in, password="abc") == ([{"password": "**********"}], "cba")


async def test_what_is_shown_is_the_same_in_every_execution():
    def order(lines: list[Line]):
        return lines[0].id.version

    assert await call(order, lines=[{"sku": "tea"}]) == ([{"lines": [{"item": "tea", "count": 1}]}], "4")


@pytest.mark.parametrize(
    ("when", "asks"),
    [
        ("arguments.amount > 50", False),
        ("arguments.amout > 50", True),
        ("payload.tier != 'gold'", True),
        ("payload.tier in ['new']", True),
        ("arguments.amout > 50 and arguments.amount = 1", True),
        ("arguments.amount > 50 or payload.`is new`", True),
        ("$exists(payload.tier) and payload.tier = 'new'", False),
        ("$string(arguments.amount) = 'payload.tier' /* payload.x */", False),
    ],
)
async def test_a_missing_value_does_not_waive_an_approval(when, asks):
    def refund(amount: int):
        return "paid"

    assert await call(refund, {"when": when}, amount=5) == ([{"amount": 5}] * asks, "paid")
