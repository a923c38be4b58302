from pathlib import Path


def test_a_short_soak_of_every_fault(cluster, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import soak

    cluster.run(soak.set_up)
    for seed, fault in enumerate(list(soak.FAULTS) * 2):
        soak.cycle(cluster, seed, fault)
    soak.cycle(cluster, 99, "none")
    for wrong, violation, _ in cluster.run(soak.audit):
        assert wrong == []
        assert violation < 1e-3
