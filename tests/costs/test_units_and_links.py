import pickle
import subprocess
import sys

import numpy as np
import pytest

from collab.costs import Link, format_bytes, format_seconds
from collab.costs.links import PRESETS
from collab.costs.units import parse_bandwidth, parse_bytes, parse_seconds


def test_sizes():
    written = {
        "4 MiB": 2**22, "8M": 2**23, "8k": 8192, "4 MB": 4_000_000, "1.5KiB": 1536, "12": 12,
        "1e6": 10**6, "1_000 bytes": 1000, "0": 0, 7: 7, 1e6: 10**6, np.int64(2**60 + 1): 2**60 + 1,
    }  # fmt: skip
    assert {text: parse_bytes(text) for text in written} == written


def test_rates():
    written = {
        "1 Gbit/s": 125e6, "10 GB/s": 1e10, "100Mbps": 12.5e6, "1 Gb/s": 125e6, "1gbps": 125e6,
        "1 GBps": 1e9, "1 MiB/s": 2**20, "100mbit": 12.5e6, "2.5 GBit/s": 312.5e6, "8 kb/s": 1000,
    }  # fmt: skip
    assert {text: parse_bandwidth(text) for text in written} == written


def test_times():
    written = {"50 us": 50e-6, "50µs": 50e-6, "1.5 ms": 0.0015, "2 sec": 2, "0": 0, 0.25: 0.25}
    assert {text: parse_seconds(text) for text in written} == written


@pytest.mark.parametrize(
    ("parse", "bad"),
    [(parse_bytes, bad) for bad in ("4 Mb", "4 Mbit", "-1", -1, 1.5, "", "1,5 MB", True, None)]
    + [(parse_bandwidth, bad) for bad in ("10G", "1 gb/s", "1 GBPS", "1 GB", 1e9, "0 GB/s")]
    + [(parse_seconds, bad) for bad in ("50", "5 m", -1, float("nan"), "1 GB")],
)
def test_unclear_quantities_are_refused_by_name(parse, bad):
    with pytest.raises(ValueError) as error:
        parse(bad)
    assert repr(bad) in str(error.value)


def test_formatting():
    sizes = [format_bytes(n) for n in (0, 1000, 1536, 10**6, 2**20 - 1, 2**33)]
    assert sizes == ["0 B", "1000 B", "1.5 KiB", "977 KiB", "1 MiB", "8 GiB"]
    times = [format_seconds(t) for t in (0, 5e-5, 0.00099999, 1234.5, float("nan"))]
    assert times == ["0 s", "50 µs", "1 ms", "1234 s", "nan s"]


def test_links_are_values():
    link = Link.parse("1 Gbit/s", "50 us")
    assert link == Link(125e6, 50e-6) == Link.parse("Ethernet 1G") == Link.parse("125 MB/s, 50 us")
    assert len({link, Link.parse(link), pickle.loads(pickle.dumps(link))}) == 1
    assert Link.parse("1 Gbit/s").latency == Link.parse("ethernet-1g", 0).latency == 0
    assert (str(link), str(Link.parse("10 GB/s"))) == ("1 Gbit/s, 50 µs", "10 GB/s")


def test_every_preset_survives_its_label():
    for name in PRESETS:
        link = Link.parse(name, within_node="nvlink-4", ranks_per_node=2)
        assert Link.parse(str(link)) == link


def test_ranks_of_one_node_use_the_inner_link():
    link = Link.parse("1 Gbit/s", within_node="10 GB/s", ranks_per_node=2)
    assert [link.between(2, other).bandwidth for other in (1, 3, 4)] == [125e6, 1e10, 125e6]


def test_bad_links_name_the_cause():
    with pytest.raises(ValueError, match="infiniband-hdr"):
        Link.parse("infiniband")
    with pytest.raises(ValueError, match="both or neither"):
        Link.parse("1 Gbit/s", within_node="pcie-4")
    with pytest.raises(ValueError, match="ranks_per_node"):
        Link.parse("1 Gbit/s", within_node="pcie-4", ranks_per_node=0)
    with pytest.raises(TypeError, match=r"Link\.parse"):
        Link("1 Gbit/s")


def test_costs_need_only_the_standard_library():
    script = "import sys, collab.costs; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
