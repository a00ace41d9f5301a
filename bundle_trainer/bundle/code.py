"""MONAI's config syntax: `@` references, `%` macros and `$` code. No other module spells or parses it.

A matcher takes any config value, and says no to one that is not text.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_SIGILS = ("$", "@", "%")
_SEPARATOR = "(?:#|::)"
_ID = rf"\w+(?:{_SEPARATOR}\w+)*"
_REFERENCE = re.compile(f"@({_ID})")
_TORCH_LOAD = re.compile(rf"torch\.load\(\s*(?:f\s*=\s*)?@({_ID})\s*[,)]")
_SEED = re.compile(rf"set_determinism\(\s*(?:seed\s*=\s*)?(?:(\d+)|@({_ID}))")
_COMMON_KEY = re.compile(r"(?:.*\.)?CommonKeys\.(\w+)")
_MOVES = re.compile(r"to|cuda|cpu|float|eval|train|device|compile|convert_sync_batchnorm|(Distributed)?DataParallel")
_NUMBER_LIST = re.compile(r"\[[-\d.,e\s]+\]")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv}
# Stands for `@id` while code is read as Python.
_LOOK_UP = "__ref__"


# The syntax: writing it

NOTHING = "$None"


def reference(id: str) -> str:
    return f"@{id}"


def expression(python: str) -> str:
    return f"${python}"


def import_of(module: str) -> str:
    return f"$import {module}"


def literal(text: str) -> str:
    """Return a config value that MONAI reads back as exactly `text`.

    MONAI rewrites `#` and relative ids in every string, and takes a leading `$`, `@` or `%` for syntax.
    """
    if "#" not in text and "::" not in text and not text.startswith(_SIGILS):
        return text
    return "$" + repr(text).replace("#", r"\x23").replace("@", r"\x40").replace("%", r"\x25")


def literal_mapping(mapping: dict[Any, Any]) -> str | None:
    """Return code for a mapping whose keys JSON would turn into text, or None if it holds syntax of its own."""
    if re.search(r"['\"][$@%]|#|_target_", repr(mapping)):
        return None
    return "$" + repr(mapping).replace("@", r"\x40")


def metadata_text(text: str) -> str:
    """MONAI parses the metadata as a config, but others read it as it is. A leading space keeps it text for both."""
    return f" {text}" if text.startswith(_SIGILS) else text


def as_python(value: Any) -> str:
    """Return what stands for a config value inside other code."""
    return value.removeprefix("$") if is_computed(value) else repr(value)


def with_references(node: Any, rename: Callable[[str], str]) -> Any:
    """Return a copy of a part of a config in which each reference leads to `rename(id)`."""
    if isinstance(node, dict):
        return {key: with_references(item, rename) for key, item in node.items()}
    if isinstance(node, list):
        return [with_references(item, rename) for item in node]
    return _REFERENCE.sub(lambda match: reference(rename(normal_id(match[1]))), node) if references(node) else node


def redirected(text: str, old: str, new: str) -> str:
    """Return `text` with its references to the id `old`, or to anything inside it, leading to `new`."""
    return re.sub(rf"{_reference_pattern(old)}\b", lambda _: reference(new), text)


# The syntax: reading it


def normal_id(id: str) -> str:
    """Spell an id with `#`, as `bt` does throughout. MONAI also accepts `::`."""
    return id.replace("::", "#")


def is_expression(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$")


def is_computed(value: Any) -> bool:
    """Tell whether `value` begins as code or a reference does, and so may not be the text that it shows."""
    return isinstance(value, str) and value.startswith(("$", "@"))


def is_macro(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("%")


def is_syntax(value: Any) -> bool:
    """Tell whether `value` is code, a macro or a reference."""
    return is_expression(value) or is_macro(value) or alias(value) is not None


def is_import(value: Any) -> bool:
    """Tell whether `value` is an import statement, which MONAI runs wherever it stands."""
    return _found(r"\A\$(import|from)\s", value)


def references(value: Any) -> list[str]:
    """Return the ids that one string refers to."""
    return _ids(_REFERENCE, value) if is_expression(value) or _found(rf"\A@{_ID}\Z", value) else []


def references_within(node: Any) -> list[str]:
    """Return the ids that are referred to anywhere inside a list or a mapping."""
    return _ids(_REFERENCE, str(node))


def alias(value: Any) -> str | None:
    """Return X if `value` is just `@X` or `$@X`."""
    match = _REFERENCE.fullmatch(value.removeprefix("$").strip()) if isinstance(value, str) else None
    return normal_id(match[1]) if match else None


def copied_id(value: Any) -> str | None:
    """Return X if `value` is the macro `%X`, and X is a whole id in the same config."""
    names_file = _found(r"(?i)\.(json|ya?ml)", value)
    is_relative = _found(rf"\A%{_SEPARATOR}", value)
    return normal_id(value[1:]) if is_macro(value) and not (names_file or is_relative) else None


def with_whole_ids(text: str, place: Sequence[str]) -> str:
    """Spell a string as MONAI does on reading it: with `::`, and with each relative id counted from its `place`."""

    def whole(match: re.Match[str]) -> str:
        if (up := len(match[2]) // 2) > len(place):
            raise ValueError(f"the relative id in `{text}` leads out of the config")
        return match[1] + "".join(f"{key}::" for key in place[:-up])

    return re.sub("([@%])(:{2,})", whole, text.replace("#", "::"))


def macro_source(macro: str) -> tuple[str, str]:
    """Return the file that a macro copies from, which is empty for its own config, and the id there."""
    in_file = re.fullmatch(rf"(?is)%(.*\.(?:json|ya?ml))(?:{_SEPARATOR}(.*))?", macro)
    return (in_file[1], in_file[2] or "") if in_file else ("", macro[1:])


def refers_by_position(value: Any, list_id: str) -> bool:
    """Tell whether `value` picks from a list by number, as `@steps#2` and `$@steps[:-1]` do."""
    return _found(rf"{_reference_pattern(list_id)}(?:{_SEPARATOR}|\[)", value)


def builds_on(value: Any, earlier: Any) -> bool:
    """Tell whether `value` is code that holds the code or the reference `earlier`."""
    return is_expression(value) and is_computed(earlier) and as_python(earlier) in value


def can_run_with(value: str, unresolved: str) -> bool:
    """Tell whether MONAI can evaluate `value` with one reference left as it is written, as inside quotes."""
    if not is_expression(value):
        return True
    python = _REFERENCE.sub(lambda match: match[0] if normal_id(match[1]) == unresolved else "_", value[1:])
    try:
        ast.parse(python.strip())
    except SyntaxError:
        return False
    return True


def static_value(value: str, value_of: Callable[[str], Any]) -> Any:
    """Compute `$` code of literals, references and arithmetic, running none of it. Other code raises ValueError."""

    def compute(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(name), args=[ast.Constant(str(id))]) if name == _LOOK_UP:
                return value_of(id)
            case ast.Call(func=ast.Name("len"), args=[argument]):
                return len(compute(argument))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](compute(left), compute(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not compute(operand)
            case ast.IfExp(test, body, otherwise):
                return compute(body if compute(test) else otherwise)
            case ast.List(items) | ast.Tuple(items):
                return [compute(item) for item in items]
            case ast.Subscript(container, index):
                return compute(container)[compute(index)]
            case ast.Attribute() if key := _COMMON_KEY.fullmatch(ast.unparse(node)):
                return key[1].lower()
        return ast.literal_eval(node)

    return compute(_parsed(value))


def parsed_import(statement: str) -> ast.Module:
    """Return an import statement as Python, or an empty module if it is none that Python would accept."""
    try:
        return ast.parse(statement[1:])
    except SyntaxError:
        return ast.parse("")


# What a bundle's code does


def uses_import(value: Any, statement: str) -> bool:
    """Tell whether `value` is code that mentions the last name which an import statement binds."""
    name = statement.split()[-1].partition(".")[0]
    return is_expression(value) and _found(rf"(?<![\w@.'\"/]){re.escape(name)}\b", value)


def has_branches(value: Any) -> bool:
    """Tell whether a part of the code may never run."""
    return _found(r"\b(if|and|or)\b", value)


def has_lambda(value: Any) -> bool:
    return _found(r"\blambda\b", value)


def is_lambda(value: Any) -> bool:
    return _found(r"\A\$lambda\b", value)


def has_call(value: Any) -> bool:
    """Tell whether `value` is code that calls a function or defines one."""
    return is_expression(value) and _found(r"\w\(|lambda", value)


def builds_object(value: Any) -> bool:
    """Tell whether `value` is code that calls a class, going by the capital letter."""
    return _found(r"\A\$.*\b[A-Z]\w+\(", value)


def is_list(value: Any) -> bool:
    """Tell whether `value` is code that is written as a list or a list comprehension."""
    try:
        return is_expression(value) and isinstance(_parsed(value), ast.List | ast.ListComp)
    except SyntaxError:
        return False


def may_be_list(value: Any) -> bool:
    """Tell whether `value` is code that gives anything but a function, a type or a device."""
    is_type_or_device = _found(r"(?s)\A\$(torch|np|numpy)\.(\w+|device\(.*)\Z", value)
    return is_expression(value) and not (is_lambda(value) or is_type_or_device)


def joins_references(value: Any) -> bool:
    """Tell whether `value` is just `$@X + @Y + ...`."""
    return _found(rf"\A\$\s*@{_ID}(\s*\+\s*@{_ID})+\s*\Z", value)


def switches_on(value: Any, argument: str) -> bool:
    """Tell whether `value` is code that passes `argument=True`."""
    return _found(rf"\A\$.*\b{argument}=True", value)


def only_moved(value: Any) -> str | None:
    """Return X if the code only moves the network `@X` to a device or wraps it, and leaves what it computes."""
    networks = [id for id in references(value) if not re.search("device|gpu|rank", id)]
    if len(networks) != 1 or not all(map(_MOVES.fullmatch, re.findall(r"(\w+)\(", value))):
        return None
    is_whole = _found(rf"\A[^\[]*@{_ID}(\.\w+\(|[,)]).*\Z", value)  # Not an item or an attribute of it.
    return networks[0] if is_whole else None


def only_seeds(value: Any) -> bool:
    """Tell whether `value` is just `$@X.set_random_state(...)`, which gives X itself."""
    return _found(rf"\A\$@{_ID}\.set_random_state\([^()]*\)\Z", value)


def calls_run(value: Any) -> bool:
    return _found(r"\.run\(", value)


def run_called_on(value: Any) -> list[str]:
    """Return each X of `@X.run(`."""
    return _ids(rf"@({_ID})\.run\(", value)


def seed_given(value: Any) -> int | str | None:
    """Return the number, or the id, that the code gives to `set_determinism`."""
    match = _SEED.search(value) if isinstance(value, str) else None
    if not match:
        return None
    return int(match[1]) if match[1] else normal_id(match[2])


def weights_loaded_into(value: Any) -> str | None:
    """Return X if the code is `@X.load_state_dict(...)`, or such a call on a part of X."""
    return next(iter(_ids(rf"\A\$@({_ID})[\w.]*\.load_\w*state_dict\(", value)), None)


def torch_loaded(value: Any) -> list[str]:
    """Return each X of `torch.load(@X)`."""
    return _ids(_TORCH_LOAD, value)


def reads_files(value: Any) -> bool:
    return is_expression(value) and _found(r"glob\(|open\(|listdir\(|load\w*\(|read_\w+\(", value)


def may_make_files(text: str) -> bool:
    """Tell whether code, or the name of a `_target_`, may download, unpack or save something."""
    return _found(r"(?i)download|bundle\.load|extractall|save\(", text)


def only_saves(value: Any) -> bool:
    """Tell whether `value` is code that writes a file and starts no engine."""
    return is_expression(value) and _found(r"\b(save|savez|save_state|imsave)\(", value) and not calls_run(value)


def extends_import_path(text: str) -> bool:
    """Tell whether code may import from other folders than the bundle's own."""
    return "sys.path" in text.replace("sys.path.append(@bundle_root)", "")


def sets_learning_rate(node: Any) -> bool:
    """Tell whether parameter groups, as a list or as code, hold an `lr`."""
    return _found(r"""\blr\\?['"=]""", repr(node))


def manages_processes(value: Any) -> bool:
    """Tell whether `value` is code that opens or closes the process group, or picks the process's GPU."""
    return is_expression(value) and _found(r"\b(init_process_group|destroy_process_group|cuda\.set_device)\(", value)


def depends_on_rank(value: Any) -> bool:
    return _found(r"get_rank\(|['\"]RANK['\"]", value)


def partitioned(value: Any) -> str | None:
    """Return the reference `@X` of `partition_dataset(@X, ...)`."""
    match = re.search(rf"partition_dataset\(\s*(?:data\s*=\s*)?(@{_ID})", str(value))
    return match[1] if match else None


def mentions(value: Any, names: Iterable[str]) -> bool:
    """Tell whether one of `names` stands as a whole word anywhere in `value`."""
    return any(_found(rf"\b{re.escape(name)}\b", str(value)) for name in names)


def numbers_in(value: Any) -> list[float] | None:
    """Return the first list of numbers that is written in code, as in `torch.tensor([1, 2])`."""
    match = _NUMBER_LIST.search(value) if isinstance(value, str) else None
    return ast.literal_eval(match[0]) if match else None


# Changes to a bundle's code


def with_numbers(value: str, numbers: Sequence[float]) -> str:
    """Return the code with other numbers in place of those that `numbers_in` finds."""
    return value.replace(_NUMBER_LIST.findall(value)[0], str(list(numbers)))


def moved_off_cuda(value: Any, device: str) -> Any:
    """Return code that uses the id `device` wherever it named CUDA outright."""
    # MONAI cannot parse an expression that holds both a reference and the word "import".
    if not is_expression(value) or "import" in value:
        return value
    value = re.sub(r"""torch\.device\(\s*['"]cuda(:\d+)?['"]\s*\)""", reference(device), value)
    return value.replace(".cuda()", f".to(@{device})")


def without_device_ids(value: str) -> str:
    return re.sub(r"\b(device_ids\s*=\s*)\[[^\]]*\]", r"\1None", value)


def followed_by(transforms: str, id: str) -> str:
    """Return the list of what the code or reference `transforms` gives, and then the transform at `id`."""
    return f"$[*monai.utils.ensure_tuple({transforms.removeprefix('$')}), @{id}]"


# The code that `bt` adds to a training config

HIGHER_IS_BETTER = "$monai.engines.utils.default_metric_cmp_fn"
LOWER_IS_BETTER = "$lambda now, best: best < 0 or now < best"
OFF_RANK_ZERO = "$torch.distributed.get_rank() > 0"


def off_rank_zero_or(disabled: Any) -> str:
    """Return a `_disabled_` that holds on every rank but the first, and wherever the bundle's own did."""
    return f"{OFF_RANK_ZERO} or str({as_python(disabled)}).lower() == 'true'"


def list_of(id: str) -> str:
    return f"$[@{id}]"


def call_on(id: str, method: str, *arguments: str) -> str:
    """Return a call of a method of the object at `id`, with the objects at the ids `arguments`."""
    return f"$@{id}.{method}({', '.join(map(reference, arguments))})"


def path_below(folder: str, path: str) -> str:
    """Return a path inside the folder that the id `folder` holds."""
    return f"$@{folder} + '/{path}'"


def sqlite_uri_below(folder: str, path: str) -> str:
    return f"$'sqlite:///' + {as_python(path_below(folder, path))}"


def stored_cases(run_folder: str, side: str) -> str:
    """Return one side of the `split.json` in the folder that the id `run_folder` holds."""
    return f"$json.loads(pathlib.Path(@{run_folder}, 'split.json').read_bytes())['{side}']"


def images_of(cases: str) -> str:
    return f"$[case['image'] for case in {as_python(cases)}]"


def encode_overlapping(values: Sequence[int]) -> str:
    """Return a function from a mask to a channel for each of these label values."""
    return f"$lambda x: torch.stack([x.squeeze(0) == value for value in {list(values)}]).float()"


def encode_regions(regions: Sequence[Sequence[int]]) -> str:
    """Return a function from a mask to a channel for each of these unions of label values."""
    union = "sum(x.squeeze(0) == value for value in values)"
    return f"$lambda x: torch.stack([{union} for values in {list(map(list, regions))}]).float()"


# Two functions: one puts a channel for the background before those of regions, and the other takes it away.
LENT_BACKGROUND = ("$lambda x: torch.cat([x.amax(0, keepdim=True) == 0, x])", "$lambda x: x[1:]")


def encode_class(values: Sequence[int]) -> str:
    """Return a function from a label value to its place in `values`."""
    return f"$lambda label: {list(values)}.index(label)"


def is_label_function(value: Any) -> bool:
    """Tell the functions above, for any label values. Their result follows from their argument and their text."""

    def form(text: str) -> str:
        return re.sub(r"\[[-\d, \[\]]*\]", "[]", text)

    written = (encode_overlapping([]), encode_regions([]), encode_class([]), *LENT_BACKGROUND)
    return isinstance(value, str) and form(value) in map(form, written)


# The code that `bt` adds to an inference config

FLOAT32 = "$torch.float32"
BEST_DEVICE = "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')"
PREDICTIONS_OF_ENGINE = "$monai.handlers.from_engine('pred')"
IMAGE_METADATA_OF_BATCH = "$lambda batch: [item['image'].meta for item in batch]"
# For transforms that insist on a label: one for a case that is yet to be loaded, and one for a loaded case.
ADD_PATH_AS_LABEL = "$lambda case: {'label': case['image'], **case}"
ADD_BLANK_LABEL = "$lambda case: {**case, 'label': case['image'][:1] * 0}"


def torch_device(name: str) -> str:
    return f"$torch.device('{name}')"


def files_in(folder: str) -> str:
    """Return the paths of the files in the folder that the id `folder` holds. It needs `pathlib` imported."""
    return f"$sorted(str(path) for path in pathlib.Path(@{folder}).glob('[!.]*.*'))"


def cases_of(paths: str) -> str:
    """Return a case for each image in the list that the id `paths` holds."""
    return f"$[{{'image': path}} for path in @{paths}]"


def untraced(transform: str) -> str:
    """Return a function that applies the transform at this id, and leaves no record for `Invertd` to undo."""
    return f"$lambda image: monai.data.MetaTensor(@{transform}(image.as_tensor())).copy_meta_from(image)"


def for_volumes_only(inferer: str) -> str:
    """Return an inferer that gives a volume to the one at this id, and a slice straight to the network."""
    return f"$lambda inputs, network: @{inferer}(inputs, network) if inputs.ndim == 5 else network(inputs)"


def paint_layers(values: Sequence[int], channels: Sequence[Sequence[int]]) -> str:
    """Return a function from channels to a mask: each value is painted, in turn, where all its `channels` are on."""
    top = f"torch.stack([(x[at].amin(0) > 0) * layer for layer, at in enumerate({channels}, 1)]).amax(0)"
    return f"$lambda x: x.new_tensor({[0, *values]})[{top}][None]"


def large_components(output: int, least: float, overlap: bool) -> str:
    """Return a function that marks all of a mask but the components of one class that are smaller than `least`."""
    region = f"x[{output}] > 0" if overlap else f"x[0] == {output}"
    label = "monai.utils.optional_import('scipy.ndimage')[0].label"
    components = f"{label}(({region}).cpu().numpy(), numpy.ones((3,) * (x.ndim - 1)))[0]"
    voxel = "numpy.linalg.norm(x.affine.cpu().numpy()[:-1, : x.ndim - 1], axis=0).prod()"
    kept = f"torch.from_numpy((n == 0) | (numpy.bincount(n.ravel()) * {voxel} >= {least * (1 - 1e-6):.9g})[n])[None]"
    others = f" | (torch.arange(len(x)) != {output}).reshape(-1, *[1] * n.ndim)" if overlap else ""
    return f"$lambda x: (lambda n: {kept}{others})({components}).to(x.device)"


def painted_layers(value: Any) -> tuple[list[int], list[list[int]]] | None:
    """Return the arguments of `paint_layers`, if that wrote `value`."""
    if not (match := re.search(r"new_tensor\((\[[-\d, ]+\])\).*enumerate\((\[[\d, \[\]]+\]), 1\)", str(value))):
        return None
    values, channels = ast.literal_eval(match[1])[1:], ast.literal_eval(match[2])
    return (values, channels) if value == paint_layers(values, channels) else None


# What an export looks for in a config, and the code that it adds

_ABSOLUTE_PATH = r"(?:/|~/|[A-Za-z]:[\\/])\S"
_APPENDED_TEXT = re.compile(r"""\+\s*['"]+/""")


def absolute_path(value: Any) -> str | None:
    """Return the absolute path that `value` is, or that its code begins with."""
    if is_expression(value):
        quoted = re.match(rf"""\$(['"])({_ABSOLUTE_PATH}.*?)\1""", value)
        return quoted[2] if quoted else None
    return value if _found(rf"\A{_ABSOLUTE_PATH}", value) else None


def holds_absolute_path(value: Any) -> bool:
    """Tell whether `value` is an absolute path, or code that quotes one."""
    quotes_one = is_expression(value) and _found(rf"""[$(\[,=\s]['"]{_ABSOLUTE_PATH}""", without_appended(value))
    return quotes_one or absolute_path(value) is not None


def absolute_paths(value: Any) -> list[str]:
    """Return the absolute path that `value` is, or each that its code quotes."""
    if not is_expression(value):
        return [value] if absolute_path(value) else []
    return [path for _, path in re.findall(rf"""(['"])({_ABSOLUTE_PATH}.*?)\1""", without_appended(value))]


def without_appended(text: str) -> str:
    """Drop each slash that only seems to start an absolute path, as in `@bundle_root + '/data'`."""
    return _APPENDED_TEXT.sub("+", text)


def appends(value: Any, id: str) -> bool:
    """Tell whether `value` is code that adds the text at `id` to the end of another."""
    return is_expression(value) and _found(rf"\+\s*{_reference_pattern(id)}\b", value)


def lists_every_file(value: Any, folder: str) -> bool:
    """Tell whether `value` is code that lists all visible files in the folder that the id `folder` holds."""
    return is_expression(value) and _found(rf"Path\(@{folder}\)\.r?glob\('\[!\.\](\*\.)?\*'\)", value)


def numbered_cases(folder: str, numbers: Mapping[str, str | list[str]]) -> str:
    """Return a case for each `CASE_0000.*` in a folder. `numbers` has each field's numbers. It needs `pathlib`."""

    def file(number: str) -> str:
        return f"'_{number}.'.join(str(first).rsplit('_0000.', 1))"

    fields = [
        f"{field!r}: {file(given) if isinstance(given, str) else '[' + ', '.join(map(file, given)) + ']'}"
        for field, given in numbers.items()
    ]
    return f"$[{{{', '.join(fields)}}} for first in sorted(pathlib.Path(@{folder}).glob('[!.]*_0000.*'))]"


def inferring_one_output(inferer: str, key: str | int) -> str:
    """Return an inferer that shows the one at this id only one of a network's outputs, by name or by position."""
    if isinstance(key, str):
        pick = f"(given._asdict() if hasattr(given, '_asdict') else given)[{key!r}]"
    else:
        pick = f"(list(given.values()) if isinstance(given, dict) else monai.utils.ensure_tuple(given, True))[{key}]"
    return f"$lambda inputs, network: @{inferer}(inputs, lambda part: (lambda given: {pick})(network(part)))"


def torchscript_in(file: str) -> str:
    return f"$torch.jit.load({as_python(path_below('bundle_root', file))}, map_location=@device)"


def onnx_in(file: str) -> str:
    """Return a function from a batch to the outputs of the network in a bundle's file. It needs `onnxruntime`."""
    session = f"onnxruntime.InferenceSession({as_python(path_below('bundle_root', file))})"
    return f"$lambda x, session={session}: torch.from_numpy(session.run(None, {{'image': x.numpy(force=True)}})[0])"


def inferring_with(inferer: str, program: str) -> str:
    """Return an inferer that gives the one at this id a `program` for its network, and keeps the image's metadata."""
    call = f"lambda part: monai.utils.convert_to_dst_type(@{program}(part.as_subclass(torch.Tensor)), part)[0]"
    return f"$lambda inputs, network: @{inferer}(inputs, {call})"


def is_multiple(id: str, factor: Any) -> str:
    return f"$@{id} % ({as_python(factor)}) == 0"


def loading_weights(network: str, file: str) -> str:
    """Return a statement that gives a network the weights in a file of the bundle."""
    path = as_python(path_below("bundle_root", file))
    return f"$@{network}.load_state_dict(torch.load({path}, map_location='cpu'))"


def unpickling_all(value: str) -> str:
    """Return the code with each `torch.load(@X` reading as it did before torch 2.6."""
    if "weights_only" in value:
        return value
    return re.sub(
        rf"(torch\.load\(\s*(?:f\s*=\s*)?@{_ID}[^()]*(?:\([^()]*\)[^()]*)*)\)", r"\1, weights_only=False)", value
    )


def _found(pattern: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(pattern, value))


def _ids(pattern: str | re.Pattern[str], value: Any) -> list[str]:
    return [normal_id(id) for id in re.findall(pattern, value)] if isinstance(value, str) else []


def _reference_pattern(id: str) -> str:
    return "@" + _SEPARATOR.join(map(re.escape, id.split("#")))


def _parsed(value: str) -> ast.expr:
    python = _REFERENCE.sub(lambda match: f"{_LOOK_UP}({normal_id(match[1])!r})", value[1:])
    return ast.parse(python.strip(), mode="eval").body
