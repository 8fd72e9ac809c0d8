"""Small programs of each generation of TensorFlow and Keras. Each saves, and judges a checkpoint."""

import itertools

import numpy as np

import bundle
from tests.support.oracles import need

WORDS = [b"ash", b"elm"]


class Program:
    """`variables` has the weights by a label, and `state` has what only training needs.

    `head` names the last layer. A program that has `extras` has partitions, dropout and tables, where it can.
    """

    sliced = ()

    def __init__(self, extras, optimizer, head="head", dtype="float32"):
        self.tf, self.extras, self.head, self.dtype = need("tensorflow"), extras, head, dtype
        self.variables, self.state, self.table = {}, {}, None
        self.build(optimizer)

    def scramble(self, seed):
        rng = np.random.default_rng(seed)
        for variable in [*self.variables.values(), *self.state.values()]:
            self.assign(variable, (rng.integers(1, 64, tuple(variable.shape)) / 8).astype(self.dtype))
        if self.table is not None:
            self.fill_table()
        return self

    def assign(self, variable, value):
        variable.assign(value)

    def read(self, variable):
        return self.tf.convert_to_tensor(variable).numpy()

    def fill_table(self):
        self.table.insert(WORDS, self.tf.constant([3, 4], "int64"))

    def values(self):
        found = {label: self.read(variable) for label, variable in (self.variables | self.state).items()}
        if self.table is not None:
            found["table"] = self.read(self.table.lookup(self.tf.constant(WORDS)))
        return found

    def save(self, path):
        return self.tf.train.Checkpoint(**self.objects).save(path)

    def restore(self, prefix):
        status = self.tf.train.Checkpoint(**self.objects).read(prefix)
        status.assert_existing_objects_matched().expect_partial()
        return self


class Saver(Program):
    def build(self, optimizer):
        v1, self.graph = self.tf.compat.v1, self.tf.Graph()
        with self.graph.as_default(), v1.variable_scope("model"):
            cut = v1.fixed_size_partitioner(3) if self.extras else None
            self.sliced = ["embedding"] * self.extras
            self.variables = {
                "embedding": v1.get_variable(
                    "embedding", (7, 4), self.tf.as_dtype(self.dtype), partitioner=cut
                ),
                "head": v1.get_variable(f"{self.head}/kernel", (4, 2), self.dtype),
            }
            if self.extras:
                self.table = self.tf.lookup.experimental.MutableHashTable(
                    self.tf.string, self.tf.int64, -1, name="model/table"
                )
        with self.graph.as_default():
            if optimizer:
                adam = v1.train.AdamOptimizer()
                adam.minimize(self.tf.reduce_sum(self.tf.matmul(*self.variables.values())))
                self.state = {"moment": adam.get_slot(self.variables["head"], "m")}
            self.saver, self.session = v1.train.Saver(), v1.Session()
            self.session.run(v1.global_variables_initializer())

    def assign(self, variable, value):
        with self.graph.as_default():
            self.session.run(variable.assign(self.tf.constant(value)))

    def read(self, variable):
        return self.session.run(self.tf.convert_to_tensor(variable))

    def fill_table(self):
        with self.graph.as_default():
            self.session.run(self.table.insert(WORDS, self.tf.constant([3, 4], "int64")))

    def values(self):
        with self.graph.as_default():
            return super().values()

    def save(self, path):
        with self.graph.as_default():
            return self.saver.save(self.session, path)

    def restore(self, prefix):
        with self.graph.as_default():
            self.saver.restore(self.session, prefix)
        return self


class Modules(Program):
    has_slots = True

    def build(self, optimizer):
        tf, model, head = self.tf, self.tf.Module(), self.tf.Module()
        parts = [tf.Variable(np.zeros((rows, 4), self.dtype), name="embedding") for rows in (3, 2, 2)]
        if self.extras:
            model.embedding = need("tensorflow.python.distribute.sharded_variable").ShardedVariable(parts)
            model.table = self.table = tf.lookup.experimental.MutableHashTable(
                self.tf.string, self.tf.int64, -1
            )
            model.noise, self.sliced = tf.random.Generator.from_non_deterministic_state(), ["embedding"]
        else:
            model.embedding = parts[0]
        head.kernel = tf.Variable(np.zeros((4, 2), self.dtype), name="output")
        setattr(model, self.head, head)
        self.variables, self.objects = {"embedding": model.embedding, "head": head.kernel}, {"model": model}
        if optimizer:
            optimizers = need("tf_keras").optimizers
            self.objects["optimizer"] = adam = (optimizers.legacy if self.has_slots else optimizers).Adam()
            adam.apply_gradients([(tf.ones_like(head.kernel), head.kernel)])
            self.state = {"moment": adam.get_slot(head.kernel, "m") if self.has_slots else adam._momentums[0]}

    def export(self, path):
        self.tf.saved_model.save(self.objects["model"], path)

    def served(self, path):
        model = self.tf.saved_model.load(path)
        return self.read(model.embedding), self.read(getattr(model, self.head).kernel)

    def answers(self):
        return [self.read(variable) for variable in self.variables.values()]


class Keras3(Program):
    library, batch = "keras", np.array([[1, 5], [0, 6]])

    def build(self, optimizer):
        keras = need(self.library)
        embedding, head = (
            keras.layers.Embedding(7, 4, dtype=self.dtype),
            keras.layers.Dense(2, dtype=self.dtype),
        )
        middle = [keras.layers.BatchNormalization(dtype=self.dtype), keras.layers.Dropout(0.5)] * self.extras
        name = self.head

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.body = keras.Sequential([embedding, *middle])
                setattr(self, name, head)

            def call(self, x):
                return getattr(self, name)(self.body(x))

        self.model = Net()
        self.model(self.batch)
        self.variables = {"embedding": embedding.weights[0], "head": head.weights[0], "bias": head.weights[1]}
        self.variables |= {f"norm {at}": own for layer in middle for at, own in enumerate(layer.weights)}
        self.objects = {"model": self.model}
        if optimizer:
            self.model.compile(keras.optimizers.Adam(), "mse")
            self.model.train_on_batch(self.batch, np.ones((2, 2, 2), self.dtype))
            self.state = {"moment": self.model.optimizer._momentums[-2]}

    def export(self, path):
        self.model.export(path, verbose=False)

    def served(self, path):
        serve = self.tf.saved_model.load(path).signatures["serving_default"]
        ((name, spec),) = serve.structured_input_signature[1].items()
        return [own.numpy() for own in serve(**{name: self.tf.cast(self.batch, spec.dtype)}).values()]

    def answers(self):
        return [self.read(self.model(self.batch))]


class Keras2(Keras3):
    library = "tf_keras"

    def export(self, path):
        self.model.save(path)


class Managed:
    def save(self, path):
        with bundle.CheckpointManager(path) as manager:
            manager.save(1, self.objects)
        return self.tf.train.latest_checkpoint(path)


class ManagedModules(Managed, Modules):
    has_slots = False


class ManagedKeras2(Managed, Keras2):
    pass


class ManagedKeras3(Managed, Keras3):
    pass


def crossed(*kinds):
    return [(kind, *flags) for kind in kinds for flags in itertools.product((False, True), repeat=2)]


def label(case):
    kind, extras, optimizer = case
    return "-".join([kind.__name__, *["extras"] * extras, *["optimizer"] * optimizer])
