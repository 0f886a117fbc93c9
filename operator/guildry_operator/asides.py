"""One pass over the revisions that run beside the agents' own workers: canaries, and old ones with work."""

from guildry.durable.finished_revisions import AgentRevision
from guildry_operator import health
from guildry_operator.builders.agent import aside_objects
from guildry_operator.builders.deployment import BuildContext
from guildry_operator.builders.identity import Identity
from guildry_operator.builders.sources import SourceMissing
from guildry_operator.degraded import Degraded
from guildry_operator.health import Health, State
from guildry_operator.kube.kinds import Object
from guildry_operator.manifests import Manifests
from guildry_operator.monitor import Figures
from guildry_operator.plan import Plan
from guildry_operator.rollouts import Course, workload_state
from guildry_operator.traffic import Traffic
from guildry_operator.workloads import Workloads


class Asides:
    """NATS says which revisions there are: those that have queues of their own."""

    def __init__(self, course: Course, manifests: Manifests, workloads: Workloads) -> None:
        self.canaries: dict[str, Health] = {}  # by what to call them
        self.old: list[Object] = []  # for the status
        self.trouble: Degraded | None = None
        self.is_retiring = False
        self._course = course
        self._manifests = manifests
        self._workloads = workloads
        self._figures = Figures()

    async def retire(self, traffic: Traffic) -> None:
        """Removes the queues of the revisions that nothing needs. `apply` then lets their objects go."""
        course, workloads, figures = self._course, self._workloads, traffic.figures
        others = {
            each for each in figures.aside if each[0] in course.serving.ids and not self._is_canary(each)
        }
        if any(figures.aside[each] for each in others):
            await traffic.recall()
        # What a current revision has parked goes to the agent's own workers, once they all run it.
        current = others & course.serving.revisions.items()
        replaced = {each for each in current if workloads.runs_only(*each) and not figures.aside[each]}
        serving = workloads.serving_revisions()
        old = {each for each in others - current if each[1] not in serving}
        lost = {each for each in old if not workloads.deployment(*each) and not await self._plan_of(each)}
        idle = {each for each in old if not figures.aside[each] and not figures.parked[each[1]]}
        if due := replaced | lost | idle:
            self.is_retiring = bool(due - await traffic.retire(idle - lost, replaced | lost))
        self._figures = traffic.figures

    async def apply(self, agents: dict[str, Identity], context: BuildContext) -> None:
        figures, workloads = self._figures, self._workloads
        for agent_id, revision in (each for each in sorted(figures.aside) if each[0] in agents):
            identity, which = agents[agent_id].aside(revision), (agent_id, revision)
            is_current = self._course.serving.revisions.get(agent_id) == revision
            parked = 0 if is_current else figures.parked[revision]
            if not (self._is_canary(which) or figures.aside[which] or parked or workloads.deployment(*which)):
                continue
            refusal = await self._apply(identity, which, context)
            if refusal is not None:
                workloads.retain(*which)
            found, failure = workload_state(workloads, figures, *which)
            if self._is_canary(which):
                if failure is not None:  # the next pass rolls it back
                    found = health.reconciling("RollingOut", failure)
                self.canaries[f"the canary of agent {agent_id}"] = refusal or found
            elif not is_current:
                names = {"agent": agent_id, "revision": revision, "deployment": identity.name}
                self.old.append(names | {"parked": parked, "backlog": figures.aside[which]})
                if (found := refusal or found).state is State.STALLED and (parked or figures.aside[which]):
                    cause = f"{agent_id}@{revision} has work and can't run ({found.reason}: {found.message})"
                    self.trouble = Degraded(
                        "OldRevisionStalled", f"{cause}. Mend it, or use `guildry runs migrate`"
                    )

        needed = {revision for _, revision in figures.aside} | workloads.serving_revisions()
        self._manifests.keep_only([*self._in_use, *map(self._manifest_of, needed)], workloads)

    async def _apply(self, identity: Identity, which: AgentRevision, context: BuildContext) -> Health | None:
        plan, newest, canary = await self._plan_of(which), self._course.serving.spec, self._course.canary
        if plan is None:
            self._workloads.retain(*which)
            return None
        assert plan.spec is not None and newest is not None
        # By its revision, since the agent may have been renamed.
        agent = next(each for each in plan.spec.agents if plan.revisions[each.id] == which[1])
        percent = canary.percent if canary and self._is_canary(which) else None
        try:
            objects = aside_objects(identity, plan.spec, agent, newest, percent, context)
        except SourceMissing as error:
            return health.stalled(error.reason, str(error))
        return await self._workloads.apply(objects)

    def _is_canary(self, which: AgentRevision) -> bool:
        return self._course.canary is not None and which in self._course.canary.canary.items()

    @property
    def _in_use(self) -> list[str | None]:
        return [self._course.manifest, self._course.newest]

    def _manifest_of(self, revision: str | None) -> str | None:
        return self._manifests.holding(revision, self._in_use)

    async def _plan_of(self, which: AgentRevision) -> Plan | None:
        plan = await self._manifests.load(self._manifest_of(which[1]))
        return plan if plan is not None and which[1] in plan.revisions.values() else None
