"""Schemathesis sends valid and invalid requests to every route in the OpenAPI document."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

from tests.support.desk import desk
from tests.support.gateway import OWNER_TOKEN, gateway_of

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


async def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(start_guild, model, p, tmp_path):
    echo = {"name": "echo", "subscribe": ["fuzz"], "publish": ["ticket.done"]}
    gateway = {"limits": {"requests_per_s": 10_000}, "chat": {"output": "text"}}
    guild = await start_guild(desk(model, p, echo, entry="fuzz", gateway=gateway), name="fuzzed")
    await guild.client.submit({"customer": "c"}, "ticket.escalated")
    failed = await guild.run({"customer": "c", "text": "bounce"}, topic="ticket.new")
    # Real ids, so that requests get past the 404s.
    known = {"run_id": failed.run_id, "agent_id": "resolve", "model": "fuzzed"}
    known |= {"letter_id": (await guild.held("dead"))[0].id, "approval_id": (await guild.held("human"))[0].id}
    real = (
        "".join(f'"path.{name}" = "{value}"\n' for name, value in known.items()) + '"body.model" = "fuzzed"\n'
    )

    async with gateway_of(guild) as served:
        paths = (await served.http.get("/openapi.json")).json()["paths"]
        for parameters, examples in ((real, 20), ("", 5)):
            (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"query.wait" = 0\n{parameters}')
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json"]
            command += ["-H", f"Authorization: Bearer {OWNER_TOKEN}", "--checks", CHECKS, "--seed", "1"]
            command += [
                "--max-examples",
                str(examples),
                "--request-timeout",
                "60",
                "--suppress-health-check",
                "all",
            ]
            command += ["--phases", "coverage,fuzzing" if parameters else "fuzzing"]
            done = await asyncio.to_thread(
                subprocess.run, command, cwd=tmp_path, capture_output=True, text=True
            )
            print(done.stdout, done.stderr)
            assert done.returncode == 0
            assert re.search(rf"Tested: {sum(map(len, paths.values()))}\b", done.stdout)
