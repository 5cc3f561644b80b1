"""Prints the table of error rates in docs/internals/method.md."""

from functools import partial

from tests.analysis.simulation import STEP, bursty_steps, ceiling, exceeded_by, floor, lognormal_steps, outcome_shares

RUNS = SAMPLES = 2000
BURSTS = partial(bursty_steps, slow_share=0.055)
CASES = {
    "p95 budget that 0.5% of samples exceed": (lognormal_steps, ceiling("p95", exceeded_by(0.005))),
    "p95 budget that 5.5% exceed": (lognormal_steps, ceiling("p95", exceeded_by(0.055))),
    "Floor exactly at the true median": (lognormal_steps, floor(1 / STEP)),
    "p95 budget that 5.5% exceed, in bursts": (BURSTS, ceiling("p95", 2 * STEP)),
    "The same with min_samples: 1000": (BURSTS, ceiling("p95", 2 * STEP, min_samples=1000)),
}

if __name__ == "__main__":
    for case, (steps, criterion) in CASES.items():
        shares = [outcome_shares(partial(steps, count=SAMPLES, correlation=r), criterion, RUNS) for r in (0, 0.8)]
        print(f"{case:42}", *(f"{share['pass']:7.1%}" for share in shares))
