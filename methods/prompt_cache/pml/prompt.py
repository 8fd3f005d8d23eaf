"""A prompt: imports from one schema, then closing text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from harness.core.errors import UserError, require, unknown
from methods.prompt_cache.pml.markup import Characters, Element, Role
from methods.prompt_cache.pml.schema import Module, without_blanks
from methods.prompt_cache.pml.text import Text, trimmed

ModulePath = tuple[str, ...]  # names from the root down; () is the schema itself


@dataclass(frozen=True)
class Import:
    path: ModulePath
    arguments: dict[str, str]
    where: str = field(compare=False)


@dataclass(frozen=True)
class Prompt:
    schema: str
    imports: tuple[Import, ...]  # sorted: the order in which they were written means nothing
    closing: Text
    where: str = field(compare=False)


def build_prompt(root: Element, schemas: Mapping[str, Module]) -> Prompt:
    if root.name != "prompt":
        raise root.error(f"expected <prompt>, not <{root.name}>")
    if list(root.attributes) != ["schema"]:
        raise root.error('a prompt has one attribute: <prompt schema="NAME">')
    name = root.attributes["schema"]
    _require_known(root, "schema", name, schemas)
    after_imports = max((index + 1 for index, item in enumerate(root.content) if isinstance(item, Element)), default=0)
    head = Element(root.name, {}, root.where, "", root.content[:after_imports])
    imports = sorted(_imports(head, schemas[name], ()), key=lambda imported: imported.path)
    tail = [item for item in root.content[after_imports:] if isinstance(item, Characters | Role)]
    closing = trimmed((item.text if isinstance(item, Characters) else item for item in tail), edge="")
    if not (imports or closing):
        raise root.error("the prompt is empty")
    return Prompt(name, tuple(imports), closing, root.where)


def _imports(parent: Element, module: Module, path: ModulePath) -> Iterator[Import]:
    offered = {submodule.name: (submodule, union) for submodule, union in module.submodules()}
    taken: dict[int, str] = {}  # by module or, for its members, by union
    for item in without_blanks(parent):
        if not isinstance(item, Element):
            cause = "an import holds no text" if path else "text must follow the last import; write < as &lt;"
            raise UserError(f"{item.where}: {cause}")
        _require_known(item, "module", item.name, offered)
        submodule, union = offered[item.name]
        rival = taken.get(id(union or submodule))
        require(rival != item.name, f"{item.where}: '{item.name}' is imported twice")
        require(rival is None, f"{item.where}: '{rival}' and '{item.name}' are members of one union: import one")
        taken[id(union or submodule)] = item.name
        for attribute in item.attributes:
            _require_known(item, "parameter", attribute, (parameter.name for parameter in submodule.parameters()))
        yield Import((*path, item.name), item.attributes, item.where)
        yield from _imports(item, submodule, (*path, item.name))


def _require_known(element: Element, kind: str, name: str, valid: Iterable[str]) -> None:
    if name not in (names := list(valid)):
        raise element.error(str(unknown(kind, name, names)) if names else f"unknown {kind} '{name}': there are none")
