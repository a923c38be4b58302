import gzip
import re
import warnings
from pathlib import Path

import made_up
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from collab.results import read_log
from collab.results.logs import format_table

DATA = Path(__file__).parent / "data"
NCCL, OSU, DEEPSPEED = (
    (DATA / f"{name}.log").read_text()
    for name in ("nccl_all_reduce", "osu_allreduce", "deepspeed_summary")
)
BENCH = format_table(made_up.bandwidth())
UNNAMED = re.sub(r"# Collective.*\n", "", NCCL)
# Its rows fit an allgather and an all-to-all alike.
GATHERING = UNNAMED.replace(" sum", "none").replace("0.07", "0.04")
GATHERING = GATHERING.replace("1.50", "0.75").replace("3.00", "1.50")
BARE = "".join(NCCL.splitlines(keepends=True)[11:16])


@pytest.fixture
def read(tmp_path):
    def read(content, name="run.log", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, **options)

    return read


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


def test_three_tools_agree_on_one_allreduce(read):
    for text in (NCCL, OSU, DEEPSPEED):
        table = read(text, collective="all_reduce", world_size=4).table
        row = table[table["seconds"] == 1e-3].iloc[0]
        assert (row["algbw_gb_s"], row["busbw_gb_s"]) == pytest.approx((1, 1.5), rel=1e-5)


@pytest.mark.parametrize(
    "resave",
    [
        *map(prefixed, ["[1,0]<stdout>:", " 0: ", "[0] ", "gpu-a: ", "[rank0]:", "    ", "> "]),
        prefixed("2026-01-02T03:04:05.678Z worker-0  | "),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace(" ", "\u00a0").encode("utf-16") + b"x",
        lambda text: bytes(4097) + text.encode(),
        lambda text: text.replace("\n", "\x1b[0m\ngpu-a:70:71 [0] NCCL INFO 4 coll channels\n"),
        lambda text: b"caf\xe9 job\n" + text.rstrip().encode(),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("#wrong\n", "#wrong  <- my note\n"),
        lambda text: text + "\n3 jobs done\n",
    ],
)
def test_logs_as_people_save_them(read, resave):
    for text in (NCCL, OSU, DEEPSPEED, BENCH):
        assert_frame_equal(read(resave(text), world_size=4).table, read(text, world_size=4).table)


@pytest.mark.parametrize("host", ["gpu-a", "other"])
def test_a_debug_line_in_the_middle_of_a_row(read, host):
    broken = NCCL.replace("-1    20.00", f"-1{host}:70:70 [0] NCCL INFO Launch mode\n    20.00")
    assert_frame_equal(read(broken).table, read(NCCL).table)


@pytest.mark.parametrize(
    ("header", "row", "collective"),
    [
        (
            "size count type redop" + " time algbw busbw error" * 2,
            "sum" + " 1000 1.00 1.50 2e-07" * 2,
            "allreduce",
        ),
        (
            "size count type redop" + " time algbw busbw error" * 2,
            " 1000 1.00 0.75 N/A" * 2,
            "alltoall",
        ),
        (
            "size count type root" + " cputime algbw busbw error" * 2,
            "0" + " 1.0e+03 1 1 0e+00" * 2,
            "broadcast",
        ),
        ("bytes N type root time algbw busbw res", "0 1.000 1.00 1.00 0e+00", "broadcast"),
        (
            "size count type redop root"
            + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2
            + " timestamp",
            "none -1" + " 1000 1.00 0.75 0 9 9 9 9" * 2 + " 2026-01-02 03:04:05",
            "allgather",
        ),
    ],
)
def test_nccl_layouts(read, header, row, collective):
    table = read(
        f"# {header}\n1000000 250000 float {row}\n", collective=collective, world_size=4
    ).table
    assert table[["bytes", "seconds"]].to_numpy().tolist() == [[1e6, 1e-3]]


def test_what_follows_from_the_rows_is_not_asked_for(read):
    result = read(BARE)
    assert result.table[["collective", "world_size"]].iloc[0].tolist() == ["allreduce", 4]


def test_what_cannot_be_known_is_asked_for_by_name(read):
    two_ranks = re.sub(r"#  Rank  [23].*\n", "", UNNAMED)
    two_ranks = two_ranks.replace("0.07", "0.05").replace("1.50", "1.00").replace("3.00", "2.00")
    with pytest.raises(ValueError, match=r"line 9: .*allreduce or sendrecv\); pass collective=$"):
        read(two_ranks)
    for text in (OSU, DEEPSPEED, "".join(BARE.splitlines(keepends=True)[:3])):
        with pytest.raises(ValueError, match=r"pass .*world_size=$"):
            read(text)


@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("all_gather_output.dat.1", "allgather"),
        ("ncclAllGather-16n.txt", "allgather"),
        ("2026-01-02.alltoall_perf.out", "alltoall"),
        ("ALL2ALL.LOG", "alltoall"),
        ("all_gather_vs_alltoall.log", None),
        ("all_reduce_output.dat", None),  # the rows say otherwise
        ("gather_results.log", None),
        ("smallgathering.log", None),
    ],
)
def test_a_file_name_serves_where_the_log_is_silent(read, name, collective):
    if collective is None:
        with pytest.raises(ValueError, match="pass collective="):
            read(GATHERING, name)
    else:
        result = read(GATHERING, name)
        assert set(result.table["collective"]) == {collective}
        assert f"{collective} is from the file's name" in repr(result)


def test_a_file_name_yields_to_the_log_and_to_the_caller(read):
    for text, options, collective in (
        (NCCL, {}, "allreduce"),
        (UNNAMED, {}, "allreduce"),
        (GATHERING, {"collective": "alltoall"}, "alltoall"),
    ):
        result = read(text, "all_gather.log", **options)
        assert set(result.table["collective"]) == {collective} and not result.meta["notes"]
    with pytest.raises(ValueError, match="pass collective="):  # it names one test of several
        read(GATHERING + UNNAMED, "all_gather.log")


@pytest.mark.parametrize("program", ["all_reduce_perf.exe", "/gather/AllReduce_v2", "a.out"])
def test_a_renamed_program(read, program):
    assert_frame_equal(read(NCCL.replace("all_reduce_perf", program)).table, read(NCCL).table)


def test_a_collective_without_a_bus_bandwidth_is_pointed_out(read):
    with pytest.warns(UserWarning, match="No bus bandwidth is defined for hypercube"):
        assert read(NCCL.replace("all_reduce", "hypercube")).table["busbw_gb_s"].isna().all()


@pytest.mark.parametrize(
    ("program", "old", "new", "labels"),
    [
        ("all_reduce", "sum", "max", ["sum", "max"]),
        ("all_reduce", "float", "half", ["float", "half"]),
        ("all_reduce", "sum", "sum", ["nccl-tests", "run 2"]),
        ("reduce", "-1", " 3", ["root 0", "root 3"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not fit reduce")
def test_the_runs_within_one_table_stay_apart(read, program, old, new, labels):
    rows = "".join(NCCL.splitlines(keepends=True)[13:16])
    text = NCCL.replace(rows, rows + rows.replace(old, new)).replace("all_reduce", program)
    result = read(text.replace(" -1 ", "  0 ") if program == "reduce" else text)
    for same in (result, read(format_table(result))):
        assert [(curve.label, len(curve.rows)) for curve in same.curves()] == [
            (label, 3) for label in labels
        ]


def test_osu_runs_are_told_apart_by_their_titles_and_types(read):
    def run(manner, datatype):
        title = f"# OSU MPI {manner} Allreduce Latency Test v7.3\n# Datatype: MPI_{datatype}.\n"
        return f"{title}# Size Avg Latency(us)\n4 5.00\n"

    result = read(run("", "INT") + run("", "FLOAT") + run("Non-blocking", "INT"), world_size=2)
    assert [curve.label for curve in result.curves()] == ["int", "float", "int, non-blocking"]


def test_rccl_is_neither_mpi_nor_nccl(read):
    amd = NCCL.replace("# Using devices", "rccl-tests: Version develop:1a2b3c4\n# Using devices")
    for text, transport in (
        (amd, "rccl"),
        (OSU.replace("OSU MPI", "OSU RCCL-ROCM"), "rccl"),
        (OSU.replace("OSU MPI", "OSU NCCL"), "nccl"),
        (OSU.replace("OSU MPI", "OSU MPI-ROCM"), "mpi"),
    ):
        assert set(read(text, world_size=4).table["transport"]) == {transport}


def test_what_the_caller_says_is_checked(read):
    with pytest.raises(ValueError, match="the log says 4 ranks"):
        read(NCCL, world_size=8)
    with pytest.raises(ValueError, match="the log holds allreduce"):
        read(NCCL, collective="broadcast")
    with pytest.warns(UserWarning, match="does not fit allreduce on 8 ranks"):
        read(BARE, collective="allreduce", world_size=8)
    for options in ({"collective": "sum"}, {"world_size": 0}, {"world_size": "4"}):
        with pytest.raises(ValueError, match="must be"):
            read(OSU, **options)


def test_rows_after_a_failed_test_are_not_credited_to_it(read):
    failed = NCCL.partition("    20.00")[0].replace("all_reduce", "alltoall")
    with pytest.warns(UserWarning, match=r"line 15: the test failed, 0 rows in \(alltoall\)"):
        result = read(f"{failed}\ngpu-a: Test NCCL failure common.cu:401 'network error'\n{NCCL}")
    assert result.table["collective"].tolist() == ["allreduce"] * 3


def test_wrong_values_are_reported(read):
    with pytest.warns(UserWarning, match="line 15: nccl-tests found wrong values"):
        read(NCCL.replace("1.52      0", "1.52     12"))


def test_several_tables_stay_separate_curves(read):
    result = read(OSU + NCCL + NCCL + DEEPSPEED, collective="allreduce", world_size=4)
    curves = [(curve.key["method"], len(curve.rows)) for curve in result.curves()]
    assert curves == [("OSU", 3), ("nccl-tests", 3), ("nccl-tests", 3), ("DeepSpeed", 1)]


@pytest.mark.parametrize(
    ("title", "header", "row", "expected"),
    [
        ("Allgather Latency", "Size Avg Latency(us)", "10 5.00", ("allgather", 20, 5e-6)),
        (
            "All-to-All Personalized Exchange Latency",
            "Size Avg Latency(us) Min Latency(us) Max Latency(us) Iterations",
            "10 5.00 4.00 6.00 100",
            ("alltoall", 20, 5e-6),
        ),
        (
            "All-to-Allv Personalized Exchange Latency",
            "Size Avg Latency(us)",
            "10 5.00",
            ("alltoallv", 20, 5e-6),
        ),
        (
            "Reduce_scatter Latency",
            "Size Avg Latency(us) Validation P50 Tail Lat(us)",
            "10 5.00 Pass 4.00",
            ("reduce_scatter", 10, 5e-6),
        ),
        (
            "Non-blocking Broadcast Latency",
            "Size Overall(us) Compute(us) Pure Comm.(us) Overlap(%)",
            "10 9.00 6.00 5.00 40.00",
            ("broadcast", 10, 5e-6),
        ),
        (
            "Non-Blocking Broadcast Latency",
            "Size Pure Comm.(us)",
            "10 5.00",
            ("broadcast", 10, 5e-6),
        ),
        (
            "Allreduce Persistent Latency",
            "Size Avg Latency(us)",
            "10 5.00",
            ("allreduce", 10, 5e-6),
        ),
        ("Barrier Latency", "Avg Latency(us)", "5.00", ("barrier", 0, 5e-6)),
        ("Latency", "Size Latency (us)", "10 5.00", ("send", 10, 5e-6)),
        ("Bandwidth", "Size Bandwidth (MB/s)", "10 2.00", ("send", 10, 5e-6)),
        ("Bi-Directional Bandwidth", "Size Bandwidth (MB/s)", "10 4.00", ("sendrecv", 10, 5e-6)),
    ],
)
def test_osu_tests(read, title, header, row, expected):
    table = read(f"# OSU MPI-CUDA {title} Test\n# {header}\n{row}\n", world_size=2).table
    assert tuple(table[["collective", "bytes", "seconds"]].iloc[0]) == expected


def test_an_alltoallv_log_may_be_asked_for_as_an_alltoall(read):
    text = GATHERING.replace("# nThread", "# Collective test starting: alltoallv_perf\n# nThread")
    table = read(text, collective="alltoall").table
    assert set(table["collective"]) == {"alltoallv"}
    np.testing.assert_allclose(table["busbw_gb_s"], 0.75 * table["algbw_gb_s"])


def test_deepspeed_sizes_become_the_larger_buffer(read):
    table = read(DEEPSPEED, world_size=4).table
    assert table["collective"].tolist() == ["allreduce", "allgather", "reduce_scatter", "barrier"]
    assert table["bytes"].tolist() == [999_997, 2**22, 2**22, 0]
    assert table["caller"][1] == "gather_weights"
    np.testing.assert_allclose(table["busbw_gb_s"][1:], [1.572864, 1.572864, np.nan])


@pytest.mark.parametrize(
    ("text", "has_footer"),
    [(NCCL, True), (OSU, False), (DEEPSPEED, False)],
    ids=["nccl", "osu", "deepspeed"],
)
def test_a_file_cut_anywhere_never_gives_a_wrong_number_or_drops_a_row(read, text, has_footer):
    whole = read(text, world_size=4).table[["bytes", "seconds"]].to_numpy().tolist()
    for length in range(1, len(text), 1 + len(text) // 200):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                table = read(text[:length], world_size=4).table
            except ValueError as error:
                assert re.search(r"run\.log: line \d+", str(error))
                continue
        assert table[["bytes", "seconds"]].to_numpy().tolist() == whole[: len(table)]
        # Without a footer, a cut between two rows cannot be seen; one within a row can.
        begun = len(re.findall(r"^\s*\d", text[:length], re.MULTILINE))
        assert caught or len(table) == (len(whole) if has_footer else min(begun, len(whole)))


def test_files_that_are_not_logs(read, tmp_path):
    saved = made_up.bandwidth().save(tmp_path / "result.json").read_bytes()
    messages = {
        b"": "empty",
        b"\nname,value\n": "line 2: no table.*'name,value'",
        gzip.compress(OSU.encode()): "compressed",
        saved: "collab.load",
        OSU.replace("20.00", "20,00"): "line 4: .*does not match",
        OSU.replace("Allreduce", "MPI_Put"): "line 3: .*not supported",
        OSU.replace("MPI Allreduce", "MPI_Put"): "line 3: .*not supported",
        BENCH.rpartition("# Avg")[0]: "line 18: .*cut short",
        BENCH.replace("format 1", "format 2"): "newer collab",
    }
    for content, message in messages.items():
        with pytest.raises(ValueError, match=message):
            read(content, world_size=4)
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(ValueError, match="larger than 64 MiB"):
        read_log(tmp_path / "huge.log")


def test_our_own_table_reads_back(read):
    result = made_up.bandwidth(["1bit", 'my "ring": #2\n', "NCCL INFO"], n=3)
    result.table.loc[2, "link_kept_up"] = False
    again = read(format_table(result))
    assert_frame_equal(
        again.table[result.table.columns], result.table, check_dtype=False, rtol=0.02, atol=0
    )
    assert again.meta["environment"] == result.meta["environment"]
    assert read(format_table(result.predict(64))).meta["model"]
