"""Writes down a behaviour made in a script, so that its worker can make it again."""

from typing import Any

from guildry.agents.naming import get_qualified_class_name
from guildry.launchers.code import CodeError, import_roots
from guildry.modules.bases import ModuleBase
from guildry.modules.behaviour import Behaviour
from guildry.modules.errors import ModuleError
from guildry.modules.external import MHAEnvBase
from guildry.modules.packing import TYPES, pack
from guildry.spec.base import JsonObject

_BROKER = "Guildry brings its own NATS, so remove it"
_IMAGES = "a local run uses this Python and builds no image, so remove it"
_REPLACED = {
    **dict.fromkeys(
        ("mas_rmq_uri", "mas_rmq_exchange_name", "mas_rmq_close_on_exit", "exchange_name"), _BROKER
    ),
    **dict.fromkeys(("host", "port", "connector_cls", "connector_kwargs"), _BROKER),
    **dict.fromkeys(
        ("rebuild_agents", "rebuild_envs", "keep_containers", "local_build", "prerelease"), _IMAGES
    ),
    "mhagenta_version": _IMAGES,
    "requirements_path": "install them here, and for a cluster use `guildry build --requirements`",
    "init_script": "run it here yourself, and for a cluster use `guildry build --init-script`",
    "extra_runtime_sources": "what the script can import, its modules can; for a cluster use `guildry build`",
    "gpu_device_ids": "modules see this machine's GPUs; in a cluster, set `resources` in the manifest",
}


def refuse_replaced(function: str, options: JsonObject) -> None:
    for name in options:
        advice = f": {_REPLACED[name]}" if name in _REPLACED else ""
        raise TypeError(f"{function}() has no option {name!r}{advice}")


def module_recipe(module: ModuleBase[Any], dill: bool) -> JsonObject:
    name = f"module {_attribute(module, 'module_id')!r}"
    fields = {
        "module_id": module.module_id,
        "initial_state": pack(module.initial_state, f"the state of {name}", dill),
        "init_kwargs": pack(module.init_kwargs, f"the init_kwargs of {name}", dill),
        "tags": module.tags,
    }
    recipe = _class_recipe(module, ModuleBase, name, set(fields), dill)
    return recipe | {key: value for key, value in fields.items() if value or key == "module_id"}


def environment_recipe(world: MHAEnvBase, env_id: str, dill: bool) -> JsonObject:
    name = f"environment {env_id!r}"
    if not isinstance(world, MHAEnvBase):
        raise ModuleError(f"{name} must be an instance of MHAEnvBase, not {world!r}")
    first = pack(_attribute(world, "state"), f"the state of {name}", dill)
    return _class_recipe(world, MHAEnvBase, name, {"state"}, dill) | ({"init_state": first} if first else {})


def _attribute(behaviour: Behaviour, name: str) -> Any:
    if name not in vars(behaviour):
        raise ModuleError(f"{type(behaviour).__name__}.__init__ must call super().__init__")
    return getattr(behaviour, name)


def _class_recipe(
    behaviour: Behaviour, base: type[Any], name: str, recorded: set[str], dill: bool
) -> JsonObject:
    recipe: JsonObject = {"class_name": get_qualified_class_name(type(behaviour))}
    try:
        import_roots([recipe["class_name"]])
    except CodeError as error:
        raise ModuleError(f"{name}: {error}") from None
    now, made = vars(behaviour), behaviour._as_made or vars(behaviour)
    for changed in sorted(now.keys() - recorded - {"_as_made"}):
        if changed not in made or made[changed] is not now[changed]:
            raise ModuleError(
                f"{name} is made anew in its own process, which would lose its attribute {changed!r}. "
                "Pass the value to its constructor"
            )
    if type(behaviour).__init__ is base.__init__:
        return recipe
    args, kwargs = behaviour._made_with
    what = f"the constructor's arguments of {name}"
    packed = [pack({"value": each}, what, dill) for each in args]
    arguments = {
        "args": [each if TYPES in each else each["value"] for each in packed],
        "kwargs": pack(kwargs, what, dill),
    }
    return recipe | {"constructor": arguments}
