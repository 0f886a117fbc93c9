"""The `guildry-operator` command. Every install has it, but only the `operator` extra has its packages."""

import sys

from guildry.core.extras import missing_extra
from guildry.util.imports import import_plain_structlog, import_without


def main() -> None:
    if problem := missing_extra("operator", "guildry-operator"):
        print(problem, file=sys.stderr)
        sys.exit(2)
    import_plain_structlog()
    import_without("kopf", "kubernetes")  # 20 MB, for a way to log in that we don't use
    from guildry_operator.main import main as run

    run()


if __name__ == "__main__":
    main()
