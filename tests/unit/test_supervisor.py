from unittest.mock import Mock

from guildry.local import supervisor


async def test_a_slow_stop_names_the_busy_agents_and_then_kills_them(monkeypatch):
    monkeypatch.setattr(supervisor, "DRAIN_S", 0)
    monkeypatch.setattr(supervisor, "_QUIET_DRAIN_S", 0)
    monkeypatch.setattr(supervisor, "log", log := Mock())
    guild = supervisor.Supervisor(Mock())
    busy, idle = Mock(agent_name="busy", is_running=True), Mock(agent_name="idle", is_running=False)
    guild.replicas = [busy, idle]
    await guild._stop_replicas()
    assert log.warning.call_args.kwargs == {"agents": ["busy"]}
    assert [call[0] for call in busy.method_calls] == ["terminate", "kill"]
