"""The peer of the benchmarks on packs."""

from benchmarks import unmasked
from harness.compare import assert_same_training
from tests.hosts.pack_jobs import Packing


def test_it_trains_as_the_stock_host_with_one_call_for_each_sample(job, monkeypatch):
    stock, peer = (Packing.of(job, "neat", stock=True, steps=2, evaluate=False) for _ in range(2))
    lengths, rows = unmasked._lengths, []
    monkeypatch.setattr(unmasked, "_lengths", lambda mask: (rows.extend(lengths(mask)), lengths(mask))[1])
    with unmasked.attending_by_sample():
        found = peer.run()
    assert_same_training(found, stock.run())
    assert max(map(len, rows)) > 2
    assert all(row.count(1) <= 1 for row in rows), "padding was attended to token by token"
