import subprocess
import sys


def test_the_operator_loads_no_kubernetes_client_but_could():
    code = """
import atexit, sys
from guildry_operator.__main__ import main

@atexit.register
def show():
    print(sorted({"kopf", "kubernetes", "rich"} & set(sys.modules)), __import__("rich").__name__)

main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env={})
    assert "GUILDRY_NATS_URL is not set" in done.stderr
    assert done.stdout == "['kopf'] rich\n"
