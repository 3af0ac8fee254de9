"""The passes treat a user's template op as its traits allow, and never go by a name."""

from dataclasses import replace

import numpy as np
import pytest
from support.graphs import Builder, counts
from support.targets import assert_near

import registry
from registry.core.errors import RegistryError
from registry.dispatch.op import dispatcher_of, traits_of
from registry.dispatch.traits import Role, same_rows
from registry.graph.passes import image_by_image, row_bands

KERNEL = """
KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
    for (kr_i64 row = 0; row < args->batch; row++)
        for (kr_i64 i = 0, n = args->n; i < n; i++)
            args->y[row * n + i] = %s;
    return KR_OK;
}
"""
ROWS = (..., "n")


def give_traits(op, **traits):
    dispatcher = dispatcher_of(op)
    dispatcher.definition = replace(dispatcher.definition, traits=traits_of(op)._replace(**traits))


@pytest.fixture
def declare(tmp_path):
    """Makes an op whose arrays are all rows, from its reference and the C of one element."""

    def made(reference, element, inputs=("x",)):
        (path := tmp_path / "kernel.c.j2").write_text(KERNEL % element)
        shapes = {"inputs": dict.fromkeys(inputs, ROWS), "outputs": {"y": ROWS}}
        return registry.template(cpu=path, name=reference.__name__, dtypes=["f4"], **shapes)(
            reference
        )

    return made


@pytest.fixture
def mirror(declare):
    def mirror_rows(x):
        return x[..., ::-1]

    return declare(mirror_rows, "args->x[row * n + n - 1 - i]")


@pytest.fixture
def eager(monkeypatch):
    """Every node that can goes image by image, and in bands of single rows."""
    monkeypatch.setattr(image_by_image, "_best_count", lambda net, nodes, images: len(nodes))
    monkeypatch.setattr(row_bands, "_work", lambda node: 0)
    sizes = {"LARGE_BYTES": 0, "LAUNCH_BYTES": 0, "BAND_BYTES": 1, "_ROWS_AT_ONCE": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(row_bands, name, size)


@pytest.mark.parametrize("allowed", [True, False])
def test_a_users_op_writes_straight_into_a_concat_as_a_builtin_does(mirror, allowed):
    if not allowed:
        give_traits(mirror, writes_into_slices=False)
    g = Builder()
    plan = g.finish(g.call("concat", [g.call(mirror, g.x), g.call("softmax", g.x)], 1))
    assert [step.op for step in plan.steps] == ["mirror_rows", "softmax", *["copy"] * (not allowed)]
    assert (plan.run(g.feed)["y0"][:, :8] == g.feed["x"][..., ::-1]).all()


def test_leading_axes_do_not_say_that_a_users_op_keeps_them_apart(declare, eager):
    def less_first_row(x):
        return x - x.reshape(-1, x.shape[-1])[0]

    op, g = declare(less_first_row, "args->x[row * n + i] - args->x[i]"), Builder((3, 2, 4, 5))
    plan = g.finish(g.call(op, g.call("tanh", g.x)))
    assert counts(plan)["less_first_row"] == 1
    assert_near(plan.run(g.feed)["y0"], less_first_row(np.tanh(g.feed["x"].astype(float))))


@pytest.mark.parametrize(
    ("rule", "images", "launches"),
    [
        ({}, 3, 1),
        ({}, 1, 1),
        ({"separates_images": lambda call: True}, 3, 3),
        ({"rows": same_rows}, 1, 4),
    ],
)
def test_one_trait_makes_an_op_run_by_image_or_in_bands(mirror, eager, rule, images, launches):
    give_traits(mirror, **rule)
    g = Builder((images, 2, 4, 5))
    assert counts(g.finish(g.call(mirror, g.call("tanh", g.x))))["mirror_rows"] == launches


@pytest.mark.parametrize("role", [Role.ADD, None])
def test_an_op_that_adds_becomes_a_convolutions_residual(declare, role):
    def plus(xs, activation):
        return xs + activation

    element = "args->xs[row * n + i] + args->activation[row * n + i]"
    op, g = declare(plus, element, ("xs", "activation")), Builder()
    give_traits(op, role=role)
    assert counts(g.finish(g.call(op, g.conv(g.x), g.x)))["plus"] == (role is None)


def test_the_limit_on_a_fused_formula_counts_ops_and_not_the_signs_in_their_names():
    op, g = registry.transform(lambda x: x + 1, name="plus" + "+" * 40), Builder()
    assert len(g.finish(g.call("tanh", g.call(op, g.x))).steps) == 1


def test_a_fused_integer_power_still_checks_its_exponent():
    g = registry.Graph()
    x = g.input("x", (4,), "int32")
    g.output("y", g.call("abs", g.call("power", x, g.call("negative", x))))
    plan = registry.compile(g)
    assert plan.steps[-1].op == "power+abs"
    with pytest.raises(RegistryError, match="negative integer powers"):
        plan.run({"x": np.int32([0, -1, 2, 0])})
