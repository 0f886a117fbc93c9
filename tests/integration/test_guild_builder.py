import json
import shutil
import subprocess
import sys

import psutil
import pytest
from pydantic import ValidationError

from guildry import Agent, DependencySpec, GuildBuilder, RoutingRule
from guildry.local.errors import LocalError
from guildry.spec.loading import ManifestError
from tests.support import shop

SCRIPT = """
from guildry import Agent, DependencySpec, GuildBuilder, agent
from shop import Priced, Pricer, Order

class Doubler(Agent):
    subscribe = ["order.priced"]
    publish = ["order.done"]

    @agent.processor(Priced)
    def double(self, ctx):
        ctx.send(Priced(total=2 * ctx.payload.total))

def main():
    builder = GuildBuilder("My Shop", entry="order.new", exit=["order.done"]).add(Pricer).add(Doubler())
    prices = DependencySpec(class_name="shop.PriceList", properties={"prices": {"tea": 3}})
    builder.add_dependency_resolver("prices", prices).write_manifest("out/guild.yaml")
    print(builder.launch().run(Order(item="tea", quantity=2)).output)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    shutil.copy(shop.__file__, tmp_path)
    (tmp_path / "out").mkdir()
    return tmp_path


def test_a_launched_guild_runs_shows_its_messages_and_state_and_stops():
    before = set(psutil.Process().children())
    builder = GuildBuilder(entry="order.new", exit=["order.done"])
    builder.add(shop.Pricer).add(shop.Till, name="Front till", properties={"currency": "CHF"})
    prices = DependencySpec(class_name=f"{shop.__name__}.PriceList", properties={"prices": {"tea": 3}})
    count = {"state_update": '{"sales": $sum([guild_state.sales, 1])}'}
    builder.add_dependency_resolver("prices", prices)
    builder.add_route(RoutingRule(agent={"name": "Front till"}, guild_state_update=count))
    with builder.launch(add_probe=True) as guild:
        assert guild.run(shop.Order(item="tea", quantity=2)).output == {"receipt": "6 CHF"}
        guild.probe.clear_messages()
        guild.probe.publish("order.new", shop.Order(item="tea", quantity=1))
        assert [message.payload for message in guild.probe.get_messages()] == [
            {"total": 3},
            {"receipt": "3 CHF"},
        ]
        assert (guild.state("Front till"), guild.guild_state()) == ({"takings": 9}, {"sales": 2})
        assert guild.run(shop.Order(item="gin", quantity=1)).error.type == "KeyError"
    assert set(psutil.Process().children()) <= before
    with pytest.raises(LocalError, match="shut down"):
        guild.run({})


def test_a_script_launches_its_own_classes_and_writes_a_manifest_that_holds_them(folder):
    (folder / "main.py").write_text(SCRIPT + "if __name__ == '__main__':\n    main()\n")
    (folder / "unrelated.py").write_text("")
    done = python("main.py", cwd=folder)
    assert (done.returncode, done.stdout) == (0, "{'total': 12}\n"), done.stderr
    assert "unrelated" not in (folder / "out/guild.yaml").read_text()
    order = ["--format", "shop.Order", "--input", '{"item": "tea", "quantity": 5}']
    done = python("-m", "guildry", "run", "guild.yaml", *order, cwd=folder / "out")
    assert json.loads(done.stdout)["output"] == {"total": 30}, done.stderr


def test_a_script_without_a_main_guard_is_told_so(folder):
    (folder / "main.py").write_text(SCRIPT + "main()\n")
    done = python("main.py", cwd=folder)
    assert done.returncode == 1
    assert 'launch under `if __name__ == "__main__":`' in done.stderr


def test_mistakes_are_raised_before_anything_starts():
    class Inner(Agent):
        async def handle(self, ctx, event):
            return []

    with pytest.raises(ValueError, match="inside a function"):
        GuildBuilder().add(Inner).launch()
    with pytest.raises(ValidationError, match="already that of agent"):
        GuildBuilder().add(shop.Till).add(shop.Till)
    with pytest.raises(ManifestError, match="no agent hears 'start'"):
        GuildBuilder(entry="start").add(Agent(template_key="idle", subscribe=["other"])).launch()
