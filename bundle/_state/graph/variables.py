"""One table of a checkpoint's variables: each one's key, its paths, its own name and its role.

It reads them from whatever the checkpoint has: our record, TensorFlow's object graph, the places of a Keras
file, or the names that TensorFlow 1 gives to an optimizer's state.
"""

import re
from collections import Counter, defaultdict, deque
from functools import cached_property
from typing import NamedTuple

from bundle._core.dtypes import BY_NAME
from bundle._core.keras_names import OPTIMIZER_PLACES, TRAINING_PLACES
from bundle._core.roles import Role
from bundle._core.tensors import Tensors
from bundle._protos import checkpoint_pb as pb
from bundle._state.graph import object_graph
from bundle._state.graph.object_graph import escape, shortest_paths
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, VARIABLE

_TF1_OPTIMIZERS = (
    "Adam|AdamW|AdamWeightDecayOptimizer|LazyAdam|Nadam|Ada[Mm]ax|Momentum|MomentumW|RMS[Pp]rop|Adagrad|AdagradDA"
    "|ProximalAdagrad|Adadelta|Ftrl|LARSOptimizer|LAMB|SGD"
)
_KERAS_SCOPE = rf"(?:.*/)?(?:{_TF1_OPTIMIZERS})(?:_\d+)?/"
_TF1_SLOTS = [
    re.compile(rf"(.+)/(?:(?:{_TF1_OPTIMIZERS})(?:_\d+)?|adam_[mv]|lamb_[mv])"),
    re.compile(rf"{_KERAS_SCOPE}(.+)/(?:m|v|vhat|momentum|rms|mg|accumulator|accum_grad|accum_var|linear)"),
]
_FACTORED_SLOT = re.compile(r"(.+)(?:_slot_(?:m|v|vr|vc)|/Adafactor(?:_\d+)?|/adafactor_(?:m|v|vr|vc))")
_TF1_SCALAR = re.compile(
    rf"(?:.*/)?beta[12]_power(?:_\d+)?|{_KERAS_SCOPE}(?:iter|beta_[12]|decay|learning_rate|momentum|rho)"
)
_STEP = re.compile(r"(?:.*[/.])?(?:step|global_step|_?iterations|iter|save_counter)(?:/\.ATTRIBUTES/\w+)?")
_TABLE_HALF = re.compile(rf".*(?:{re.escape(ATTRIBUTES)}table/?|[Tt]able\w*)-(?:keys|values)")
_SEED = re.compile(r"(?:.*/)?(?:seed_generator_state(?:_\d+)?|StateVar|_state_var)(?:/\.ATTRIBUTES/\w+)?")
_STATISTIC = re.compile(r"(?:.*/)?(?:moving_(?:mean|variance)|mean|variance|count)")
_UNNAMED = re.compile(r"((.*/)?[Vv]ariable(_\d+)?)?")
# Children that only an optimizer has, in each generation of Keras.
_OPTIMIZER_SIGNS = [
    {"_iterations", "_learning_rate"},
    {"_iterations", "_variables"},
    {"iterations", "_variables", "_trainable_variables"},
    {"iter", "learning_rate", "decay"},
]
_EDGES_TO_WEIGHTS = ("_trainable_variables", "inner_optimizer")
_EDGES_TO_METRICS = ("metrics", "_metrics", "_compile_metrics", "_loss_tracker")
_MAX_PATHS, _MAX_PATHS_BY_START = 64, 16  # A graph with cycles has any number. These are the shortest.


class Variable(NamedTuple):
    key: str
    name: str  # Its own, such as net/hidden/kernel. Empty if it has none.
    role: Role
    is_optimizers: bool = False


def is_step_count(key: str) -> bool:
    return _STEP.fullmatch(key) is not None


def is_seed(key: str) -> bool:
    return _SEED.fullmatch(key) is not None


def is_table_half(key: str) -> bool:
    return "-" in key and _TABLE_HALF.fullmatch(key) is not None


class Variables:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self.graph = tensors, object_graph.read_if_sound(tensors)
        self._recorded = tensors.context.variables
        self._places = {key: place for place, key in tensors.context.places.items()}
        # For each key that the graph has: its node, its attribute, and what follows the node's path in it.
        self._nodes: dict[str, tuple[int, pb.Attribute, str]] = {}
        owned = object_graph.keys_by_attribute(self.graph, tensors.keys()) if self.graph else {}
        for number, node in enumerate(self.graph.nodes if self.graph else ()):
            for attribute in node.attributes:
                for key in owned[prefix := attribute.checkpoint_key]:
                    _, mark, name = prefix.rpartition(ATTRIBUTES)
                    self._nodes[key] = number, attribute, mark + name * bool(mark) + key.removeprefix(prefix)

    def known(self) -> list[str]:
        """The keys of which the checkpoint tells more than the key itself."""
        described = self._nodes.keys() | self._recorded.keys() | self._places.keys()
        return [key for key in self._tensors.keys() if key in described] if described else []

    def all(self) -> list[Variable]:
        return [self[key] for key in self._tensors.keys() if key != OBJECT_GRAPH_KEY]

    def name(self, key: str) -> str:
        name = self._recorded[key][0] if key in self._recorded else ""
        name = name or (self._nodes[key][1].full_name if key in self._nodes else "")
        return "" if _UNNAMED.fullmatch(name) else name

    def __getitem__(self, key: str) -> Variable:
        name, info = self.name(key), self._tensors.info(key)
        if self._is_optimizers(key):
            return Variable(key, name, Role.SLOT if info.shape else Role.COUNTER, True)
        is_float = BY_NAME[info.dtype_name].family in ("float", "complex")
        if is_table_half(key):
            role = Role.TABLE
        elif key in self._recorded and self._recorded[key][1]:
            role = Role(self._recorded[key][1])
        elif is_seed(name) or is_seed(key):
            role = Role.SEED
        elif self._is_bookkeeping(key):
            role = Role.COUNTER
        elif _STATISTIC.fullmatch(name or key):
            role = Role.STATISTIC
        elif not info.shape and (is_step_count(key) or (not is_float and info.dtype_name != "string")):
            role = Role.COUNTER
        else:
            role = Role.WEIGHT
        return Variable(key, name, role)

    def _is_optimizers(self, key: str) -> bool:
        if key in self._nodes:
            return self._nodes[key][0] not in self.outside_optimizers
        if key in self._recorded:
            return self._recorded[key][1] == Role.SLOT
        if key in self._places:
            return self._places[key].startswith(OPTIMIZER_PLACES)
        return not self.graph and self._is_tf1_state(key)

    def _is_bookkeeping(self, key: str) -> bool:
        """Whether it is a metric's, or the state of an iterator or of a Python object."""
        if key not in self._nodes:
            return self._places.get(key, "").startswith(TRAINING_PLACES)
        number, attribute, _ = self._nodes[key]
        segments = self.outside_optimizers[number].split("/")
        return attribute.name != VARIABLE or any(segment in _EDGES_TO_METRICS for segment in segments[:-1])

    def _is_tf1_state(self, key: str) -> bool:
        """A slot has a known name, and extends the name of a variable that is there."""
        tensors = self._tensors
        if _TF1_SCALAR.fullmatch(key):
            return not tensors.info(key).shape
        for pattern in (*_TF1_SLOTS, _FACTORED_SLOT):
            if match := pattern.fullmatch(key):
                segments = match[1].split("/")  # The scope that was open at `minimize` comes first.
                for variable in ("/".join(segments[start:]) for start in range(len(segments))):
                    if variable in tensors and (
                        pattern is _FACTORED_SLOT or tensors.info(variable).shape == tensors.info(key).shape
                    ):
                        return True
        return False

    @cached_property
    def optimizers(self) -> set[int]:
        """The numbers of the optimizers' nodes."""
        return {
            number
            for number, node in enumerate(self.graph.nodes if self.graph else ())
            if node.slot_variables
            or any(sign <= {child.local_name for child in node.children} for sign in _OPTIMIZER_SIGNS)
        } - {0}

    @cached_property
    def outside_optimizers(self) -> dict[int, str]:
        """The shortest path of each node that is no optimizer's own."""
        graph, optimizers = self.graph, self.optimizers
        if graph is None:
            return {}
        paths = shortest_paths(graph, lambda _, child: child.node_id not in optimizers, {0: ""})
        # Keras 3's optimizer lists the model's weights, and may be the only way to them.
        further = shortest_paths(
            graph,
            lambda parent, child: parent not in optimizers or child.local_name in _EDGES_TO_WEIGHTS,
            paths,
        )
        is_needed = any(
            graph.nodes[number].attributes for number in further.keys() - paths.keys() - optimizers
        )
        return further if is_needed else paths

    def node_of(self, key: str) -> int | None:
        return self._nodes[key][0] if key in self._nodes else None

    def home(self, key: str) -> str:
        """The key that it would have had if no optimizer had been saved with it."""
        number, _, ending = self._nodes.get(key, (-1, None, ""))
        is_by_path = ending and key in self._paths_of(key) and number in self.outside_optimizers
        return self.outside_optimizers[number] + ending if is_by_path else key

    def paths(self, key: str) -> list[str]:
        """The key itself, and then each other path in the form of a key."""
        return list(dict.fromkeys([key, *self._paths_of(key)]))

    def _paths_of(self, key: str) -> list[str]:
        number, _, ending = self._nodes.get(key, (-1, None, ""))
        return [path + ending for path in self._paths.get(number, ())]

    @cached_property
    def _paths(self) -> dict[int, list[str]]:
        if self.graph is None:
            return {}
        edges = [
            [(escape(child.local_name), child.node_id) for child in node.children]
            for node in self.graph.nodes
        ]
        found, by_start = defaultdict[int, list[str]](list), Counter[tuple[int, str]]()
        queue = deque[tuple[str, str, tuple[int, ...]]](
            (name, name, (0, child)) for name, child in edges[0] if child
        )
        while queue:
            start, path, trail = queue.popleft()
            number = trail[-1]
            by_start[number, start] += 1
            if len(found[number]) < _MAX_PATHS and by_start[number, start] <= _MAX_PATHS_BY_START:
                found[number].append(path)
                queue += [
                    (start, f"{path}/{name}", (*trail, c)) for name, c in edges[number] if c not in trail
                ]
        return found
