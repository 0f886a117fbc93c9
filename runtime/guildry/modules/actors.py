"""Builds a behaviour from its spec, calls its hooks and checks what they return. No I/O."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from guildry.agents.naming import import_named
from guildry.core.codec import from_json
from guildry.modules.bases import BASE_OF_ROLE, ModuleBase
from guildry.modules.context import Context
from guildry.modules.errors import ModuleError
from guildry.modules.external import MHAEnvBase, ReceiverBase
from guildry.modules.outboxes import refuse_keywords
from guildry.modules.packing import pack, pack_json, unpack
from guildry.modules.states import State
from guildry.spec.modules import BehaviourFields, Environment, ModuleSpec

B = TypeVar("B")


def behaviour_class(class_name: str, base: type[B]) -> type[B]:
    kind = import_named(class_name)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ModuleError(f"{class_name} must be a subclass of {base.__name__}")
    return kind


class Actor(ABC):
    """A module or an environment, as the runtime sees it."""

    periodic = False
    receives = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.hook = "__init__"  # the last one called, for an error's text

    @abstractmethod
    def start(self, stored: dict[str, Any] | None, restarted: bool) -> None:
        """`stored` is None if there is no commit or snapshot to go on from."""

    @abstractmethod
    def call(self, hook: str) -> None:
        """`on_first`, `step` or `on_last`."""

    @abstractmethod
    def deliver(self, agent_id: str, module_id: str, hook: str, arguments: dict[str, Any]) -> None: ...

    @abstractmethod
    def fields(self) -> dict[str, Any]: ...

    def dump(self) -> bytes:
        return pack_json(self.fields(), f"the state of {self.context.name}", self.context.dill)

    def read(self, packed: Any) -> dict[str, Any]:
        return unpack(packed if isinstance(packed, dict) else from_json(packed), self.context.dill)

    def _build(self, spec: BehaviourFields, base: type[B], /, **usual: Any) -> B:
        self.hook = "import"
        kind = behaviour_class(spec.class_name, base)
        self.hook = "__init__"
        if spec.constructor is None:
            return kind(**usual)
        args = [self.read(each)["value"] if _is_wrapped(each) else each for each in spec.constructor.args]
        return kind(*args, **self.read(spec.constructor.kwargs))

    def _refuse_result(self, behaviour: object, result: Any, remedy: str) -> ModuleError:
        if inspect.iscoroutine(result):
            result.close()
            got, remedy = "a coroutine", "Hooks are synchronous: remove `async`"
        else:
            got = "nothing" if result is None else f"a value of type {type(result).__name__}"
        return ModuleError(f"{type(behaviour).__name__}.{self.hook} returned {got}. {remedy}")


class ModuleActor(Actor):
    def __init__(self, context: Context, role: str, spec: ModuleSpec) -> None:
        super().__init__(context)
        self._role, self._spec = role, spec

    def start(self, stored: dict[str, Any] | None, restarted: bool) -> None:
        spec, context, stored = self._spec, self.context, stored or {}
        given: dict[str, Any] = {
            "initial_state": self.read(spec.initial_state),
            "init_kwargs": self.read(spec.init_kwargs),
        }
        given = {name: value for name, value in (given | {"tags": spec.tags}).items() if value}
        module: ModuleBase[Any] = self._build(
            spec, BASE_OF_ROLE[self._role], module_id=spec.module_id, **given
        )
        if not hasattr(module, "initial_state"):
            raise ModuleError(f"{type(module).__name__}.__init__ must call super().__init__")
        self._module, self.periodic, self.receives = (
            module,
            not module.is_reactive,
            isinstance(module, ReceiverBase),
        )
        module.module_id, module._context = spec.module_id, context
        module._state = state = State(context, module._outbox_class(context))
        state.load(**{**module.initial_state, **given.get("initial_state", {}), **stored})
        before = {name: self._packed(name, value) for name, value in stored.items()} if restarted else {}
        self.hook = "on_init"
        arguments = {**module.init_kwargs, **given.get("init_kwargs", {})}
        if arguments and type(module).on_init is ModuleBase.on_init:
            raise ModuleError(f"{type(module).__name__} has no on_init to take its `init_kwargs`")
        result = module.on_init(**arguments)  # type: ignore[func-returns-value]
        if inspect.iscoroutine(result):
            raise self._refuse_result(module, result, "")
        if restarted:
            # What the first on_init did is committed already, and doing it twice would undo later work.
            context.letters.clear()
            for name, packed in before.items():
                if name not in state or self._packed(name, state[name]) != packed:
                    state.load(**self.read(packed))

    def call(self, hook: str) -> None:
        self._run(hook, (), {})

    def deliver(self, agent_id: str, module_id: str, hook: str, arguments: dict[str, Any]) -> None:
        from_within = module_id and hook != "on_message"
        self._run(hook, (module_id if from_within else agent_id,), arguments)

    def fields(self) -> dict[str, Any]:
        return self._module._state.dump()

    def _run(self, hook: str, args: tuple[str, ...], kwargs: dict[str, Any]) -> None:
        self.hook, module = hook, self._module
        result = getattr(module, hook)(module._state, *args, **kwargs)
        if result is not module._state:
            raise self._refuse_result(module, result, "End it with `return state`")

    def _packed(self, name: str, value: Any) -> Any:
        return pack({name: value}, f"the state of {self.context.name}", self.context.dill)


class EnvironmentActor(Actor):
    _ANSWERS = {"on_observe": "on_observation", "on_action": "on_status"}

    def __init__(self, context: Context, spec: Environment) -> None:
        super().__init__(context)
        self._spec = spec

    def start(self, stored: dict[str, Any] | None, restarted: bool) -> None:
        first = self.read(self._spec.init_state)
        self._world = world = self._build(self._spec, MHAEnvBase, init_state=first)
        if not hasattr(world, "state"):
            raise ModuleError(f"{type(world).__name__}.__init__ must call super().__init__")
        world._context = self.context
        world.state = {**world.state, **first} if stored is None else stored

    def call(self, hook: str) -> None:
        """An environment only answers."""

    def deliver(self, agent_id: str, module_id: str, hook: str, arguments: dict[str, Any]) -> None:
        self.hook, world = hook, self._world
        result = getattr(world, hook)(world.state, agent_id, **arguments)
        state, answer = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        silent = answer is None and hook == "on_action"
        if not isinstance(state, dict) or not (silent or isinstance(answer, dict)):
            either = "`return state` or " if hook == "on_action" else ""
            raise self._refuse_result(world, result, f"End it with {either}`return state, {{...}}`")
        world.state = state
        if answer is not None:
            refuse_keywords(answer, self._ANSWERS[hook], "env_id")
            self.context.post(agent_id, module_id, self._ANSWERS[hook], answer)

    def fields(self) -> dict[str, Any]:
        return self._world.state


def _is_wrapped(argument: Any) -> bool:
    """A positional argument that JSON can't hold alone is written as {"value": ..., "$types": ...}."""
    return isinstance(argument, dict) and argument.keys() == {"value", "$types"}
