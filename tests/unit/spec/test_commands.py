from unittest.mock import Mock

import pytest
import typer
from typer.testing import CliRunner

from guildry.cli import app, manifests
from guildry.cli.batch import BatchOptions
from guildry.cli.source import Source
from guildry.cli.terminal import UsageError
from guildry.spec.loading import load_manifests


@pytest.fixture
def guildry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = typer.Typer()
    for command in (manifests.init, manifests.validate, manifests.render):
        commands.command()(command)
    return lambda *arguments: CliRunner().invoke(commands, arguments, catch_exceptions=False)


def test_init_writes_a_valid_guild_and_never_overwrites(guildry, tmp_path):
    assert guildry("init", "My Notes").exit_code == 0
    result = guildry("validate", "My Notes")
    assert (result.stdout, result.stderr) == ("Guild my-notes is valid, with 2 agents.\n", "")
    (tmp_path / "My Notes/guild.yaml").write_text("mine")
    assert guildry("init", "My Notes").exit_code == 2
    assert (tmp_path / "My Notes/guild.yaml").read_text() == "mine"


def test_rendering_keeps_the_meaning_and_is_stable(guildry, tmp_path):
    guildry("init")
    rendered = guildry("render", "guild.yaml").stdout
    (tmp_path / "again.yaml").write_text(rendered)
    assert "id: measure" in rendered
    assert load_manifests(["again.yaml"]).guild == load_manifests(["guild.yaml"]).guild
    assert guildry("render", "again.yaml").stdout == rendered


@pytest.mark.parametrize("command", ["validate", "render"])
def test_errors_go_to_standard_error_with_status_2(guildry, command):
    result = guildry(command, "absent.yaml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("absent.yaml: can't be read")


@pytest.mark.parametrize(("texts", "paths"), [(["{}", "{}"], []), ([], ["a", "b"]), (["{}"], ["a"])])
def test_a_second_source_of_input_is_refused_not_dropped(texts, paths):
    with pytest.raises(UsageError, match="give one"):
        Source(texts, paths)


def test_an_empty_format_is_refused():
    with pytest.raises(UsageError, match="--format"):
        BatchOptions(None, None, "", (), False, None)


def test_ctrl_c_during_the_imports_gives_no_traceback(monkeypatch):
    monkeypatch.setattr(app, "build_app", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        app.main()


def test_a_full_disk_is_reported(monkeypatch, capsys):
    full = Mock(write=len, flush=Mock(side_effect=OSError(28, "No space left")))
    monkeypatch.setattr("sys.stdout", Mock(buffer=full))
    with pytest.raises(typer.Exit):
        manifests.print_manifests([{}])
    assert "No space left" in capsys.readouterr().err
