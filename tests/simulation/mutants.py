"""Deliberate faults in the runtime, each of which the simulation must catch. The tree is never edited."""

import multiprocessing
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

RUNTIME = Path(__file__).resolve().parents[2] / "runtime" / "guildry"
MOST_SEEDS = 2000

# By name: text that occurs once in the runtime, and what replaces it.
MUTANTS = {
    "revisions: a wake-up forgets its revision": ("resume.revision = held.revision", "pass"),
    "revisions: a handed message loses its turn": (
        "job.line = [Place(job.run_id, job.commit_id, HANDOVER), *job.line]",
        "pass",
    ),
    "commit: no guard": ("put(subject, body, guard=guard, fence=fence)", "put(subject, body, fence=fence)"),
    "commit: the loser applies its own effects": (
        "await self.recover(outbox.run_id, outbox.commit_id, fence)",
        "await self._apply(outbox, outbox.effects[done:], fence)",
    ),
    "commit: a redelivery leaves effects unfinished": (
        "await self._apply(rest, rest.effects, fence)",
        "pass",
    ),
    "commit: an unanswered offer is acknowledged": ("if was_stored:", "if True:"),
    "commit: no compare-and-set": ("put(key, committed, loaded.revision)", "put(key, committed)"),
    "commit: loading leaves an outbox unfinished": ("await self._publish(key, loaded, read_at)", "pass"),
    "commit: the horizon is ignored": (
        "job.sequence <= loaded.record.horizon or job.redelivered",
        "job.redelivered",
    ),
    "commit: clearing overwrites": ("put(key, record, loaded.revision, ttl_s=", "put(key, record, ttl_s="),
    "commit: a chained input is acknowledged at once": (
        "return loaded, earlier",
        "return loaded, earlier + ran",
    ),
    "commit: a chain drops unpublished outboxes": ("await self.publishing", "self.publishing.cancel()"),
    "commit: a stale read is accepted": ("if transaction.read in (None, digest_of(state)):", "if True:"),
    "commit: a refusal keeps its state": ("state=undo.state, line=undo.line", "line=undo.line"),
    "commit: a refused input is acknowledged": ("ran.pop()", "pass"),
    "commit: a group goes on past a transaction": ("is_last = undo is not None or ", "is_last = "),
    "order: replicas ignore each other": ("await self._read_through(delivery.sequence)", "pass"),
    "journal: a record is not read": ("(entry := await self.get(entry_id)) is not None", "entry := None"),
    "journal: the loser keeps its own result": ("return await self.get(step_id) or record", "return record"),
    "journal: a redelivery passes for a first try": (
        "count == 1 and sequence > arrival.counts_truly_after",
        "True",
    ),
    "journal: a first try outlasts a pause": (
        "return self._is_ours_alone if was_untried",
        "return (lambda: True) if was_untried",
    ),
    "journal: each delivery has its own": (
        "message.run_id, message.id, config.agent.first_id",
        "message.run_id, message.delivery_id, config.agent.first_id",
    ),
    "fencing: the fence lets all through": ("if not await self._still_unfinished():", "if False:"),
    "fencing: an input is always unacknowledged": ("queue is not None and queue.floor < sequence", "True"),
    "fencing: an outbox is always in its record": (
        "(await self.bucket.read(key, StateRecord))[1] == loaded.revision",
        "True",
    ),
    "fencing: trimming passes queued work": ("return min([through, *floors])", "return through"),
    "joins: one arrival is enough": (
        "if self.join.add(bucket, message):",
        "if self.join.add(bucket, message) or 1:",
    ),
    "joins: a gather forgets its items": ("int(bucket.gathered, 16) | 1 << split.index", "1 << split.index"),
    "joins: a gather closes over work": ("if not _feeds(work.splits, each)]", "]"),
    "joins: a gather closes over its splitter": ("None if first_id in splitters else ", ""),
    "joins: a gather is never closed": ("await self._close(remaining, closable, suspected)", "None"),
    "waits: a turn passes the line": ("if line and mine is not line[0]:", "if False:"),
    "waits: the next turn is not woken": ("elif job.line:", "elif False:"),
    "waits: a cancel drops a turn": ("elif held.in_line or (has_remote_tasks", "elif (has_remote_tasks"),
    "waits: a caller is not woken": (
        'if ending.caller is not None and outcome.status != "open":',
        "if False:",
    ),
    "waits: a repeated hold stays": (
        "if await store.messages.guarded(run_id, _wake_id(held.id)):",
        "if False:",
    ),
    "waits: an early answer wakes nobody": ("return await self._wake_if_ready(parent, None)", "return None"),
    "waits: a later answer replaces the first": (
        'mine if old is None or old.state == "open" else None',
        "mine",
    ),
    "signals: an early one is not looked for": ("await self.match(held.branch.address, keep_s)", "pass"),
    "signals: one that came too late is lost": (
        'wait.state == "answered" and wait.answer is not None and wait.answer["id"] == signal.id',
        "True",
    ),
    "signals: a race's loser keeps its own": ("if wait.kind == SIGNAL and even_if_answered:", "if False:"),
    "runs: a later ending replaces the first": ('if current.status == "open":', "if True:"),
    "journal: branches number a shared name by arrival": ("if task is None or is_whole_task:", "if True:"),
    "runs: a delivered message is no work": (
        'yield Work("delivered", splits, queue.name, entry.sequence)',
        "pass",
    ),
    "archive: a write passes over a packed record": ("raise _Archived(entry or", "_Archived(entry or"),
    "archive: the purge doesn't wait": ("self._seen[0][0] + self._archive.overlap_s <= now", "True"),
    "runs: an unfinished commit is no work": ('yield Work("committing", splits)', "pass"),
}


def target_of(name):
    text = MUTANTS[name][0]
    found = [path for path in RUNTIME.rglob("*.py") for _ in range(path.read_text().count(text))]
    if len(found) != 1:
        raise LookupError(f"the mutant {name!r} needs {text!r} once in the runtime, and it is in {found}")
    return found[0]


def hunt(name):
    """In a process that has not yet imported the runtime: the first seed that fails, and why."""
    target, get_code = target_of(name), SourceFileLoader.get_code
    mutated = [compile(target.read_text().replace(*MUTANTS[name]), target, "exec")]

    def get_mutated_code(loader, module):
        return mutated.pop() if Path(loader.path).resolve() == target else get_code(loader, module)

    SourceFileLoader.get_code = get_mutated_code
    from tests.simulation.world import simulate

    for seed in range(MOST_SEEDS):
        if violations := simulate(seed).violations:
            return name, seed, violations[0]
    return name, None, "no seed fails" if not mutated else f"{target} was never imported"


def main(words):
    from tests.simulation.world import simulate

    names, survivors = [name for name in MUTANTS if not words or any(each in name for each in words)], 0
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        for name, seed, cause in pool.imap_unordered(hunt, names):
            if seed is not None and simulate(seed).violations:
                seed, cause = None, f"seed {seed} fails without the mutant too"
            survivors += seed is None
            verdict = "SURVIVED" if seed is None else f"seed {seed}"
            print(f"{name:48} {verdict:10} {cause[:100]}", flush=True)
    print(f"{len(names) - survivors} of {len(names)} mutants were caught")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
