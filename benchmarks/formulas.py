"""Users' formulas beside NumPy, Numba, numexpr, torch and torch.compile."""

from functools import partial

import harness
import numpy as np
import options
import peers

import registry

FORMULAS = {
    "axpy": "2.5 * x + y",
    "polynomial": "((0.25 * x + 0.75) * x - 1.5) * x * y + 2.0 * z",
    "norm": "x / sqrt(x * x + y * y + z * z + 1.0e-6)",
    "huber": "where(abs(x - y) < 1.0, 0.5 * (x - y) * (x - y), abs(x - y) - 0.5)",
    "elu": "where(x > 0.0, x, 1.5 * (exp(x) - 1.0))",
    "swish_add": "(1.5 * x + y) / (1.0 + exp(-(1.5 * x + y)))",
    "gaussian": "exp(-0.5 * (x * x + y * y)) * z",
    "cross_entropy": "maximum(x, 0.0) - x * y + log1p(exp(-abs(x)))",
    "log_ratio": "x * log((x * x + 0.5) / (y * y + 0.5))",
    "gelu_tanh": "0.5 * x * (1.0 + tanh(0.7978846 * (x + 0.044715 * x * x * x)))",
    "rotate": "x * cos(z) - y * sin(z)",
    "damped_wave": "exp(-0.1 * abs(x)) * sin(6.0 * x + y)",
    "phase": "arctan2(y, x) * sqrt(x * x + y * y)",
    "gamma": "abs(x) **2.2 * y",
}


def main() -> None:
    chosen, results = options.parse(__doc__), []
    for label, name, dtype, count in options.cases(chosen, FORMULAS):
        text = FORMULAS[name]
        args = [options.normal(count, dtype, seed) for seed, _ in enumerate(peers.variables(text))]
        out = np.zeros(count, dtype) if chosen.out else None
        formula = peers.as_function(text)
        contenders = {
            harness.OURS: partial(registry.transform(formula, name=name), *args, out=out),
            **peers.eager(text, args),
            **peers.fused(text, args, out),
        }
        expected = formula(*(arg.astype(np.float64) for arg in args))
        results += harness.measure(
            label, options.entered(chosen, contenders), expected, chosen.threads
        )
    harness.summarize(results, options.GROUPS)


if __name__ == "__main__":
    main()
