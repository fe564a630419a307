"""Patterns that find each layer in a server, which may have renamed it or joined it to others.

A name is a stack's words, a block's number, and a path in that block, as in `model.layers`, `3` and
`mlp.up_proj`. Each pattern holds only what tells its layers from those of other schemes. A set of
experts counts as one layer.
"""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from jax_mxmma._checkpoints.exporting.schemes import Scheme
from jax_mxmma._core import joined
from jax_mxmma._core.layer_names import is_repeated

_Words = tuple[str, ...]
_Paths = Mapping[_Words, Scheme]

_WORD = r"[^.\d][^.]*\."
_END = r"(\.|$)"
# Names of modules that a checkpoint does not show.
_WITHOUT_TENSORS = (r"\d+", r"(\w*_)?act(ivation)?(_\w*)?", r"\w*drop\w*", r"rotary\w*")
# Servers add and drop these words freely.
_WRAPPERS = {"model", "language_model", "llm"}


def find_patterns(
    layers: Mapping[str, Scheme], singular: Collection[str], sets: list[list[str]]
) -> Iterator[tuple[Scheme, str]]:
    """Regular expressions for `layers`.

    Args:
      singular: the plain layers that go by their last words, wherever they lie.
      sets: the linear layers, in the sets that servers may join.
    """
    layers = _unstored(layers, sets) | dict(layers)
    stacks: dict[_Words, dict[str, dict[_Words, Scheme]]] = collections.defaultdict(dict)
    rest = []
    for layer, scheme in layers.items():
        words = tuple(layer.split("."))
        at = next((i for i, word in enumerate(words) if word[:1].isdigit()), None)
        if at is not None and layer not in singular:
            stacks[words[:at]].setdefault(words[at], {})[words[at + 1 :]] = scheme
        elif words[-1] != "*":
            rest.append((words, r"(.*\.)?" if at is not None else f"({_WORD})*"))

    yield from _by_endings(rest, {tuple(x.split(".")): scheme for x, scheme in layers.items()})
    schemes = {
        stack: {scheme for paths in blocks.values() for scheme in paths.values()}
        for stack, blocks in stacks.items()
    }
    # The numbers of experts outside any block would pass for those of blocks.
    schemes |= {words: {layers[".".join(words)]} for words, _ in rest if words[-1] == "experts"}
    for stack, blocks in stacks.items():
        rivals = [x for x in schemes if x != stack and len(schemes[x] | schemes[stack]) > 1]
        start, numbers = _stack_pattern(stack, rivals), collections.defaultdict(list)
        for number, paths in blocks.items():
            for scheme, path in _by_paths(paths).items():
                numbers[scheme, path].append(number)
        for (scheme, path), found in numbers.items():
            yield scheme, start + _any_of(found) + path


def guard(linear: Collection[str], plain: Iterable[str]) -> str:
    """Starts a pattern, so that it passes over the modules that are known to be no linear layers.

    compressed-tensors 0.17 raises if a target is a block, a norm or an activation.
    """
    modules = {*linear, *(name.rpartition(".")[0] for name in plain)}
    words = {word for name in modules for word in name.split(".") if not word.isdigit()}
    own = {name.rpartition(".")[2] for name in linear} | {joined.split(x)[1] for x in linear}
    others = [*map(re.escape, sorted(words - own - {"", "experts"}))]
    others += [x for x in _WITHOUT_TENSORS if not any(re.fullmatch(x, word) for word in own)]
    return rf"(?!(.*\.)?({'|'.join(others)})$)"


def _unstored(layers: Mapping[str, Scheme], sets: list[list[str]]) -> dict[str, Scheme]:
    """The schemes of names that servers have and no tensor does. A last `*` is any other name."""
    below, joins = collections.defaultdict(set), dict[str, Scheme]()
    for each in sorted(sets, key=len):
        module, scheme = joined.split(each[0])[0], layers[each[0]]
        if each[1:]:
            names = ("*", *(name for layer in each for name in joined.joined_names(layer)))
            joins |= {f"{module}.{name}".lstrip("."): scheme for name in names}
        while is_repeated(module):
            below[module].add(scheme)
            module = module.rpartition(".")[0]
    return {f"{x}.*": found.pop() for x, found in below.items() if len(found) == 1} | joins


def _by_endings(layers: list[tuple[_Words, str]], every: _Paths) -> Iterator[tuple[Scheme, str]]:
    """Finds each of `layers` by the fewest last words that no layer of another scheme has."""
    schemes = collections.defaultdict(set)
    found: dict[tuple[Scheme, str], dict[str, None]] = collections.defaultdict(dict)
    last_words = {words[-1] for words, _ in layers}
    for words, scheme in every.items():
        if words[-1] in last_words:
            for at in range(len(words)):
                schemes[words[at:]].add(scheme)
    for words, start in layers:
        endings = (words[at:] for at in reversed(range(len(words))))
        ending = next((x for x in endings if len(schemes[x]) == 1 and not x[0].isdigit()), None)
        found[every[words], start if ending else ""][".".join(ending or words)] = None
    for (scheme, start), names in found.items():
        yield scheme, start + _any_of(names) + "$"


def _stack_pattern(stack: _Words, rivals: list[_Words]) -> str:
    """Matches any words before a block's number, in any order, but those of a rival."""
    own, others = {*stack} - _WRAPPERS, [{*x} - _WRAPPERS for x in rivals]
    if own in others:
        return "".join(rf"{re.escape(word)}\." for word in stack)
    foreign = set().union(*others) - own
    tests = [rf"(?!({_WORD})*{_any_of(sorted(foreign))}\.)"] if foreign else []
    tests += [rf"(?=({_WORD})*{_any_of(sorted(own - x))}\.)" for x in others if x < own]
    return "".join(tests) + f"({_WORD})*"


def _by_paths(paths: _Paths) -> dict[Scheme, str]:
    """Each scheme's pattern for what follows a module's name, given the paths of its layers."""
    if len(schemes := {*paths.values()}) == 1:
        return {schemes.pop(): _END}
    options, by_word = collections.defaultdict(list), collections.defaultdict(set)
    children: dict[str, dict[_Words, Scheme]] = collections.defaultdict(dict)
    for words, scheme in paths.items():
        if not words:
            options[scheme].append("$")
        elif words != ("*",):
            children[words[0]][words[1:]] = scheme
            for word in filter(str.isidentifier, words):
                by_word[word].add(scheme)

    alike = collections.defaultdict(list)
    for child, below in children.items():
        for scheme, pattern in _by_paths(below).items():
            alike[scheme, pattern].append(child)
    for (scheme, pattern), names in alike.items():
        options[scheme].append(rf"\.{_any_of(names)}{pattern}")

    # A child that no tensor names goes by any word of it that one scheme has to itself.
    unknown, default = rf"\.(?!{_any_of(children)}{_END})", paths.get(("*",))
    for scheme in sorted(schemes - {default}):
        if own := [word for word, found in by_word.items() if found == {scheme}]:
            has_own = f"({_WORD})*{_any_of(own)}{_END}"
            options[scheme].append(unknown + has_own)
            unknown += f"(?!{has_own})"
    if default:
        options[default].append(unknown)
    return {scheme: f"({'|'.join(patterns)})" for scheme, patterns in options.items()}


def _any_of(words: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, words))})"
