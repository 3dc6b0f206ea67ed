"""NIXL's side of the rows that read an arena, with the arguments and the output of `compare pulls`.

These settings are its fastest on two cores: no progress thread, no handling of a peer's failure,
lists that are prepared once, and NumPy's huge pages.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import nixl_cu12 as nixl  # type: ignore[import-not-found]
import numpy as np  # type: ignore[import-not-found]

READS = 5


def start_agent(name: str, memory: Any) -> Any:
    config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
    agent = nixl.nixl_agent(name, config)
    agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return agent


def serve(args: argparse.Namespace) -> None:
    arena = np.arange(2 * args.blocks * args.size // 8, dtype=np.uint64)
    agent = start_agent("owner", arena)
    draft = args.address_file.with_suffix(".draft")
    draft.write_text(f"{arena.ctypes.data}:{agent.get_agent_metadata().hex()}")
    draft.rename(args.address_file)
    while True:
        agent.get_new_notifs()


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def measure(args: argparse.Namespace) -> None:
    landing = np.zeros((args.blocks, args.size // 8), dtype=np.uint64)
    agent = start_agent("reader", landing)
    arena, metadata = args.dial.split(":")
    owner = agent.add_remote_agent(bytes.fromhex(metadata))

    def prepare(side: str, starts: Any) -> Any:
        rows = np.zeros((args.blocks, 3), dtype=np.uint64)
        rows[:, 0], rows[:, 1] = starts, args.size
        return agent.prep_xfer_dlist(side, rows, "DRAM")

    places = np.arange(args.blocks, dtype=np.uint64)
    sources = 2 * args.size * np.random.default_rng(7).permutation(places)
    near = prepare("NIXL_INIT_AGENT", landing.ctypes.data + args.size * places)
    far = prepare(owner, int(arena) + sources)
    every = places.astype(np.int32)
    expected = np.add.outer(sources // 8, np.arange(args.size // 8, dtype=np.uint64))

    times, on_loopback = [], loopback_bytes()
    for _ in range(READS + 1):
        landing.fill(2**64 - 1)
        start = time.perf_counter()
        read = agent.make_prepped_xfer("READ", near, every, far, every)
        state = agent.transfer(read)
        while state == "PROC":
            state = agent.check_xfer_state(read)
        read.release()
        times.append(time.perf_counter() - start)
        if not np.array_equal(landing, expected):
            raise SystemExit(f"a read ended in {state}, with the wrong bytes")
    is_on_tcp = loopback_bytes() - on_loopback > landing.nbytes
    outcome = {
        "figure": landing.nbytes / 2**20 / statistics.median(times[1:]),
        "path": "nixl on tcp" if is_on_tcp else "nixl on shared memory",
    }
    print(json.dumps(outcome), flush=True)
    # Taking the agent down can wait for the owner.
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address-file", type=Path)
    parser.add_argument("--dial")
    parser.add_argument("--blocks", type=int, required=True)
    parser.add_argument("--size", type=int, required=True)
    arguments, _ = parser.parse_known_args()
    (measure if arguments.dial else serve)(arguments)
