"""Measure anew the results that lesson 12 shows on machines with no GPU.

python scripts/save_gpu_runs.py             on a machine with GPUs; replaces the shipped files
python scripts/save_gpu_runs.py --help      for a trial on the CPU, or other sizes
"""

import argparse
from pathlib import Path

import collab
from collab.communication.device import hardware
from collab.costs.units import parse_bytes
from collab.experiments.gpu_runs import FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder to write to")
    parser.add_argument("--largest", type=parse_bytes, default="1 GiB", help="the roofline's size")
    options = parser.parse_args()
    if options.device == "cpu" and options.out.resolve() == FOLDER.resolve():
        parser.error("the shipped results must come from a GPU: give --out another folder")
    try:
        hardware.resolve(options.device)
    except ValueError as error:
        parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)

    sizes = [options.largest // 4**k for k in range(10) if options.largest // 4**k >= 1024]
    with collab.start(max(hardware.gpu_count(), 2), options.device) as cluster:
        results = {
            "roofline": collab.experiments.roofline(cluster, sizes=sizes),
            "transports": collab.experiments.bandwidth(
                cluster,
                methods=["fp32", "1bit"],
                sizes=sizes[2:] or sizes,  # ranks that share a GPU are slow
                transports=["mpi"] if options.device == "cpu" else ["nccl", "mpi"],
            ),
        }
    if any(result.meta.get("interrupted") for result in results.values()):
        parser.exit(1, "A sweep was interrupted, so nothing has been replaced.\n")
    for name, result in results.items():
        print(result.save(options.out / f"{name}.json"))


if __name__ == "__main__":
    main()
