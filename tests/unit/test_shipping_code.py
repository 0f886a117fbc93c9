import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from guildry import GuildBuilder
from guildry.launchers.code import CodeError, files_in, texts_in
from guildry.launchers.images import Recipe
from guildry.launchers.rendering import rendered
from guildry.local.errors import LocalError
from guildry.modules import ModuleError, Orchestrator
from guildry.modules.context import INSIDE_WORKER
from guildry.spec.loading import ManifestError, read_manifests
from guildry.spec.reading import read_documents

SUPPORT = Path(__file__).parents[1] / "support"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("shop.py", "shop.yaml"):
        shutil.copy(SUPPORT / name, tmp_path / "app")
    return tmp_path / "app"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def render(folder, *flags):
    command = [sys.executable, "-P", "-m", "guildry", "render", "shop.yaml", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    specs = [document.root.value["spec"] for document in read_documents("out", done.stdout)]
    return done.returncode, specs, done.stderr.decode()


def test_render_embeds_the_code_and_copies_what_the_classes_declare(folder):
    source = (folder / "shop.py").read_text() + "print('not part of the manifest')\n"
    write(folder, {"shop.py": source, "prompts/a.txt": "hi"})
    status, (guild, till), notes = render(folder, "--code", ".")
    assert status == 0
    assert "warning" not in notes
    assert guild["code"] == {"shop.py": source, "prompts/a.txt": "hi"}
    assert (guild["agents"][0]["subscribe"], guild["agents"][0]["replicas_max"]) == (["order.new"], 3)
    assert (till["guild"], till["subscribe"]) == ("shop", ["order.priced"])


def test_render_says_when_the_cluster_would_lack_a_class(folder):
    status, _, notes = render(folder)
    assert status == 0
    assert "shop.yaml:10: spec.agents[0].class_name: the cluster won't have this class" in notes
    (folder / "shop.py").unlink()
    status, specs, notes = render(folder)
    assert (status, specs) == (2, [])
    assert notes.startswith("shop.yaml:10: spec.agents[0].class_name: shop.Pricer can't be imported")
    write(folder, {"shop.yaml": (folder / "shop.yaml").read_text().replace("  entry", "  image: i\n  entry")})
    assert render(folder)[0] == 0


def test_render_names_a_file_that_does_not_compile(folder):
    write(folder, {"broken.py": "\ndef"})
    status, _, notes = render(folder, "--code", ".")
    assert (status, notes[:12]) == (2, "broken.py:2:")


def test_secrets_and_clutter_stay_out(folder):
    skipped = [".env", ".git/config", "env/pyvenv.cfg", "__pycache__/a.pyc", "data/a.csv", "lib/id.key"]
    write(folder, dict.fromkeys([*skipped, "data/keep.csv", "lib/data/a.yaml"], ""))
    write(folder, {".dockerignore": "# notes\ndata/\n!data/keep.csv\n**/*.key\n"})
    (folder / "lib/loop").symlink_to(folder)
    assert sorted(files_in(folder)) == ["data/keep.csv", "lib/data/a.yaml", "shop.py"]
    (folder / "logo.png").write_bytes(b"\x89PNG")
    with pytest.raises(CodeError, match=r"logo\.png is not UTF-8 text"):
        texts_in(folder)


@pytest.mark.parametrize(("requirement", "code_first"), [("httpx==0.28", False), ("./lib", True)])
def test_packages_are_installed_before_the_code_unless_they_are_in_it(
    folder, tmp_path, requirement, code_first
):
    write(folder, {"requirements.txt": requirement})
    (folder / "shop.py").chmod(0o600)
    (context := tmp_path / "context").mkdir()
    Recipe(folder, "guildry:1", folder / "requirements.txt").write_context(context)
    dockerfile = (context / "Dockerfile").read_text()
    assert (dockerfile.index("COPY app") < dockerfile.index("RUN pip")) == code_first
    assert (context / "app/shop.py").stat().st_mode & 0o777 == 0o644


def test_the_init_script_runs_among_the_sources_before_pip(folder, tmp_path):
    write(folder, {"requirements.txt": "lxml", "init.sh": "apt-get install gcc"})
    (context := tmp_path / "context").mkdir()
    Recipe(folder, "guildry:1", folder / "requirements.txt", folder / "init.sh").write_context(context)
    dockerfile = (context / "Dockerfile").read_text()
    assert dockerfile.index("COPY app") < dockerfile.index("RUN /opt") < dockerfile.index("RUN pip")


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """A folder on the import path. Its modules are named `own_...`, and are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("agent", "field"),
    [
        ("modules: {memory: [{module_id: m, class_name: own_a.Diary}]}", r"memory\[0\]\.class_name"),
        ("environment: {class_name: own_a.World}", r"environment\.class_name"),
        ("llm: openai/m, prompt: p, tools: [{function: own_a.search}]", r"tools\[0\]\.function"),
        ("approver: own_a.search", "approver"),
        ("dependency_map: {db: {class_name: own_a.World}}", r"db\.class_name"),
    ],
)
def test_render_imports_all_that_an_agent_names(own_modules, agent, field):
    def render_with(more=""):
        head = "{apiVersion: guildry.dev/v1alpha1, kind: Guild, metadata: {name: g}"
        write(own_modules, {"g.yaml": f"{head}, spec: {{{more} agents: [{{name: a, {agent}}}]}}}}"})
        importlib.invalidate_caches()
        return rendered(read_manifests([str(own_modules / "g.yaml")]))[1]

    with pytest.raises(ManifestError, match=f"{field}: own_a.* can't be imported"):
        render_with()
    assert render_with("image: i,") == []
    source = "from guildry.modules import MemoryBase as Diary, MHAEnvBase as World\nsearch = print\n"
    write(own_modules, {"own_a.py": source})
    (warning,) = render_with()
    assert "the cluster won't have this" in warning
    if "Diary" in agent:
        agent = agent.replace("Diary", "World")
        with pytest.raises(ManifestError, match="must be a subclass of MemoryBase"):
            render_with()


def test_a_builder_embeds_tools_and_what_scripts_import(own_modules):
    write(own_modules, dict.fromkeys(["own_tools.py", "own_rates.py", "own_unused.py"], ""))
    script = "import json, own_rates\ndef handle(payload): ..."
    agents = [
        {"name": "a", "llm": "openai/m", "prompt": "p", "tools": [{"function": "own_tools:search"}]},
        {"name": "b", "python_script": script},
    ]
    (document,) = read_documents("out", GuildBuilder(agents=agents).manifest().encode())
    assert list(document.root.value["spec"]["code"]) == ["own_rates.py", "own_tools.py"]


@pytest.mark.parametrize("legacy", [b"print 'old'", b"# caf\xe9"])
def test_a_file_that_cannot_be_embedded_is_named_and_does_not_stop_a_local_run(own_modules, legacy):
    source = "from guildry.modules import MemoryBase\nclass Diary(MemoryBase):\n    def f(): import own_old\n"
    write(own_modules, {"own_a.py": source})
    (own_modules / "own_old.py").write_bytes(legacy)
    orchestrator = Orchestrator(own_modules)
    orchestrator.add_agent("a", memory=importlib.import_module("own_a").Diary("m"))
    with pytest.raises(ModuleError, match=r"own_old\.py"):
        orchestrator.manifest()
    assert orchestrator._manifest(orchestrator._spec(), strict=False).startswith("# The code is not included")


def test_a_script_that_a_module_imports_does_not_launch_its_guild_again(own_modules, monkeypatch):
    write(
        own_modules,
        {"own_a.py": "from guildry import GuildBuilder\nGuildBuilder(agents=[{'name': 'a'}]).launch()"},
    )
    monkeypatch.setenv(INSIDE_WORKER, "1")
    with pytest.raises(LocalError, match="a worker imports this module"):
        importlib.import_module("own_a")
