"""Describe the installed package's public Python names, and say what a description has lost since an earlier one."""

import dataclasses
import enum
import inspect
import re

import emu
from emu import acl, aiv, hcomm

# Users get the other classes' instances from calls, so those constructors are internal.
CONSTRUCTED = {"QosConfig", "Workspace", "OpArgs", "AlgArgs", "ExtraArgs", "Thread", "Transfer", "Window", "Mailbox"}
OPERATORS = {"Buffer": ["__len__", "__getitem__"]}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe():
    """A dict from each dotted name to what is pinned of it. Some members exist only on instances, so a job looks."""
    return emu.run(describe_on_rank, ranks=2, timeout=90)[0]


def describe_on_rank():
    instances = make_instances()
    names = {"emu.__version__": {}}
    for prefix, module in {"emu": emu, "emu.aiv": aiv, "emu.hcomm": hcomm, "emu.acl.util": acl.util}.items():
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                names |= describe_class(f"{prefix}.{name}", value, instances)
            else:
                names[f"{prefix}.{name}"] = describe_value(value)
    names |= {f"emu.acl.{name}": {} for name in acl.__all__ if hasattr(acl, name)}
    for submodule in ("rt", "hccl", "hcomm", "emu"):
        module = getattr(acl, submodule)
        names |= {f"emu.acl.{submodule}.{name}": {} for name in module.__all__ if hasattr(module, name)}
    emu.barrier()
    return names


def make_instances():
    device = emu.device()
    comm = emu.world()
    stream = device.stream()
    memory = device.zeros(1 << 16, "u1")
    peer = 1 - emu.rank()
    pair = device.queue_pair()
    peer_memory = device.open_memory(emu.exchange(memory.export())[peer])
    workspace = aiv.Workspace(comm)
    instances = [device, comm, stream, memory, pair, workspace, device.notify(), device.event()]
    instances.append(pair.post_write(peer_memory, memory))
    instances.extend(hcomm.channels(comm, [peer]))
    instances.append(hcomm.Thread(comm))
    instances.append(hcomm.Window(comm, memory))
    workspace.launch(instances.append, 1, stream=stream)  # the kernel's argument is the Core
    stream.synchronize()
    try:
        device.open_memory("no key")
    except emu.EmuError as error:
        instances.append(error)
    return instances


def describe_class(path, cls, instances):
    if issubclass(cls, enum.Enum):
        return {path: {}} | {f"{path}.{name}": {"value": member.value} for name, member in cls.__members__.items()}
    names = {path: describe_value(cls) if cls.__name__ in CONSTRUCTED else {}}
    if issubclass(cls, tuple):
        return names | {f"{path}.{name}": {"position": position} for position, name in enumerate(cls._fields)}
    if cls.__name__ in CONSTRUCTED and dataclasses.is_dataclass(cls):
        names |= {f"{path}.{field.name}": {} for field in dataclasses.fields(cls)}
    subject = next((each for each in instances if isinstance(each, cls)), cls)
    public = [name for name in dir(subject) if not name.startswith("_") and not hasattr(Exception, name)]
    operators = [name for name in OPERATORS.get(cls.__name__, []) if hasattr(cls, name)]
    names |= {f"{path}.{name}": describe_value(getattr(cls, name, None)) for name in public}
    return names | {f"{path}.{name}": {} for name in operators}


def describe_value(value):
    if not callable(value):
        return {}
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        described = {"name": parameter.name, "kind": parameter.kind.name}
        if isinstance(parameter.default, enum.Enum):
            described["default"] = parameter.default.name
        elif parameter.default is not parameter.empty:
            described["default"] = repr(parameter.default)
        parameters.append(described)
    return {"parameters": parameters}


def pyacl_forms(calls_page):
    """The outputs and inputs of each pyACL call. Those functions take ``*args``, so only the manual has their forms."""
    forms = {}
    for outputs, name, inputs in re.findall(r"\| `(?:([\w, ]+) = )?(acl\.[\w.]+)\((.*?)\)` \|", calls_page):
        forms[name] = {"outputs": re.findall(r"\w+", outputs), "inputs": re.findall(r"\w+", inputs)}
    return forms


def breaks(released, today):
    """A line for each name that is gone, and for each change that would stop a caller."""
    for name, old in released.items():
        new = today.get(name)
        if new is None:
            yield f"{name} is gone"
        elif "parameters" not in old:
            yield from (f"{name}: its {key} was {old[key]}" for key in old if new.get(key) != old[key])
        elif "parameters" not in new:
            yield f"{name} cannot be called"
        else:
            yield from (f"{name}: {problem}" for problem in signature_breaks(old["parameters"], new["parameters"]))


def signature_breaks(released, today):
    """What a call that the released signature accepted would run into. Options in ``**`` have tests that pass them."""
    by_name = {parameter["name"]: parameter for parameter in today}
    positional = [parameter for parameter in today if parameter["kind"] in POSITIONAL]
    kept = []
    for position, old in enumerate(released):
        name = old["name"]
        if old["kind"] in VARIADIC:
            continue
        in_place = positional[position] if position < len(positional) else None
        new = in_place if old["kind"] == "POSITIONAL_ONLY" else by_name.get(name)
        if new is None:
            yield f"{name} is gone"
            continue
        kept.append(new)
        if old["kind"] in POSITIONAL and new is not in_place:
            yield f"{name} is no longer argument {position}"
        if old["kind"] != "POSITIONAL_ONLY" and new["kind"] not in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"):
            yield f"{name} cannot be given by name"
        if "default" in old and new.get("default") != old["default"]:
            yield f"the default of {name} was {old['default']}"
    for new in today:
        if new not in kept and new["kind"] not in VARIADIC and "default" not in new:
            yield f"{new['name']} is new, and has no default"
