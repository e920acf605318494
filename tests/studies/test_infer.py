import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import uqflax as uq
from uqflax.cli.main import main
from uqflax.studies import infer, sampler

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.uniform(-1, 1, (900, 2)), columns=["a", "b"])
    x["kind"] = rng.choice(["iron", "tin"], 900)
    y = pd.DataFrame({"square": x.a**2, "mass": np.exp(x.b + (x.kind == "tin"))})
    y = y.assign(square=rng.normal(y.square, 0.02), mass=y.mass * rng.lognormal(0, 0.05, 900))
    options = {"training": uq.Training(steps=600), "scaling": uq.Scaling(log_targets="mass")}
    return uq.fit(x, y, method=uq.Ensemble(members=2), progress=False, **options)


def test_the_posterior_is_that_of_a_grid(model):
    """It has two modes in `a`, and `b` trades off against the category."""
    observed, errors = np.array([0.36, 1.9]), np.array([0.03, 0.1])
    found = infer(model, observed, errors, prior=lambda x: 0.8 * x.a, draws=4000, check_rows=0)
    line = np.linspace(-0.99, 0.99, 100)
    grid = pd.MultiIndex.from_product([line, line, ["iron", "tin"]], names=found.inputs).to_frame()
    centre, spread = model.predict(grid).centre_and_spread
    sds = np.hypot(spread, [0.03, 0.1 / 1.9])
    log_density = (
        stats.norm.logpdf([0.36, np.log(1.9) + (0.1 / 1.9) ** 2 / 2], centre, sds).sum(axis=1)
        + 0.8 * grid.a
    )
    weights, draws = special.softmax(log_density), found.draws()
    for statistic in (
        lambda x: x.a > 0,
        lambda x: x.a.abs(),
        lambda x: x.b,
        lambda x: x.kind == "tin",
    ):
        assert statistic(draws).mean() == pytest.approx(weights @ statistic(grid), abs=0.04)
    assert found.diagnostics.converged.all()
    assert found.summary().kind_p_tin[0] == (draws.kind == "tin").mean()


def test_the_command_infers_checks_and_warns(model, tmp_path, capsys):
    model.save(tmp_path / "run")
    rows = {"star": ["p", "q", "r"], "KIND": "tin", "square": [0.25, 5, None], "mass": 2.7}
    pd.DataFrame(rows | {"square_err": 0.02, "mass_err": 0.05}).to_csv(
        tmp_path / "seen.csv", index=False
    )
    files = {"workdir": "run", "observed": "seen.csv", "output": "out.csv", "report": "out.html"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    assert not main(["infer", *flags, "--known=kind", "--bounds=a=0:1", "--check_rows=60"])
    found, printed = pd.read_csv(tmp_path / "out.csv"), " ".join(capsys.readouterr().out.split())
    assert list(found.star) == ["p", "q", "r"]
    assert found.a_lower[0] < 0.5 < found.a_upper[0] < found.a_lower[0] + 0.15
    assert found.a_std[2] == pytest.approx(
        12**-0.5, rel=0.15
    )  # The prior, since nothing measures it.
    assert np.abs(found.b_mean[[0, 2]]).max() < 0.05
    assert list(found.unexplained) == [False, True, False]
    assert "explains observation 2," in printed
    assert 80 <= int(printed.split("intervals cover ")[1].split("%")[0]) <= 98
    assert (tmp_path / "out.html").read_text().count("<img") == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"errors": None}, "need errors"),
        ({"errors": [0.1, -1]}, "error of 'mass' is -1"),
        ({"errors": [0.1] * 3}, "errors has shape"),
        ({"observed": [np.nan, np.nan]}, "No target has a value"),
        ({"observed": [1.0]}, "but the model has 2"),
        ({"bounds": {"c": (0, 1)}}, "no column 'c'"),
        ({"bounds": {"a": 0, "b": 0, "kind": "tin"}}, "and 0 vary"),
        ({"prior": lambda x: 0.0}, "prior must give"),
    ],
)
def test_bad_requests_are_refused(model, changes, message):
    with pytest.raises(uq.InputError, match=message):
        infer(model, **{"observed": [0.3, 2.0], "errors": 0.1} | changes)


def test_the_sampler_weighs_narrow_modes_by_their_mass():
    rng, centres, sds = np.random.default_rng(0), np.array([0.2, 0.7]), np.array([1e-4, 3e-4])

    def log_density(u):
        terms = stats.norm.logpdf(u[..., None, :], centres[:, None], sds[:, None]).sum(axis=-1)
        return special.logsumexp(terms + np.log([0.25, 0.75]), axis=-1)

    modes = np.broadcast_to(centres[:, None], (1, 2, 3))
    jumps = sampler.Jumps.at_modes(
        modes, np.eye(3) / sds[None, :, None, None] ** 2, log_density(modes)
    )
    first = sampler.resample(log_density, jumps, 8, 8, rng)
    draws = sampler.walk(log_density, first, jumps, jumps.sample(100, rng), 400, 1, rng).reshape(
        -1, 3
    )
    is_second = draws[:, 0] > 0.5
    assert is_second.mean() == pytest.approx(0.75, abs=0.04)
    np.testing.assert_allclose(draws[is_second].std(axis=0), sds[1], rtol=0.1)
