"""Launchers: finding the rank, and the training examples under torchrun."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid

import pytest
import torch
from support.processes import free_port, output, torchrun, wait_until
from support.sets import ROOT

import streamload
from streamload.loading.ranks import detect_rank

COUNT = 400

# What Slurm 22.05, Open MPI 5 and MPICH's mpirun leave in a process's environment.
STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2"}
PTY_STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PTY_PORT": "40000"}
PTY_STEP |= {"PMI_RANK": "0", "PMI_SIZE": "4"}  # with --mpi=pmi2
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1), id="batch script"),
        pytest.param(STEP, (1, 2), id="srun"),
        pytest.param(PTY_STEP | {"SLURM_PROCID": "3"}, (3, 4), id="a later task of srun --pty"),
        pytest.param(STEP | OPEN_MPI, (5, 8), id="Open MPI in Slurm"),
        pytest.param(PTY_STEP | OPEN_MPI, (5, 8), id="Open MPI in an interactive shell"),
        pytest.param(STEP | MPICH, (5, 8), id="MPICH in Slurm"),
        pytest.param(STEP | OPEN_MPI | {"RANK": "20", "WORLD_SIZE": "32"}, (20, 32), id="torchrun in both"),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert detect_rank() == expected


def test_a_command_typed_into_an_interactive_slurm_shell_runs_alone(tmp_path):
    """Real shells and terminals, set up as Slurm sets up its tasks."""

    def probe(name):
        code = "from streamload.loading.ranks import detect_rank; print(detect_rank())"
        return f"{shlex.join([sys.executable, '-c', code])} >{name} 2>&1"

    environment = os.environ | PTY_STEP | {"HISTFILE": ""}
    options = {"env": environment, "cwd": tmp_path, "start_new_session": True, "check": True, "timeout": 100}
    keyboard, terminal = pty.openpty()
    try:
        # After exec, Python is the task itself, as under `srun --pty python`.
        os.write(keyboard, f"{probe('typed')}; exec {probe('task')}\n".encode())
        shell = f"exec bash --norc -i <>{os.ttyname(terminal)} >&0 2>&0"  # opening the terminal makes it the shell's
        subprocess.run(["bash", "-c", shell], **options)
    finally:
        os.close(keyboard)
        os.close(terminal)
    # The tasks of an srun from that shell have a process group of their own too, but no terminal.
    subprocess.run(["bash", "-c", f"set -m; {probe('nested')} & wait"], **options)

    assert (tmp_path / "typed").read_text() == "(0, 1)\n"
    for name in "task", "nested":
        printed = (tmp_path / name).read_text()
        assert "reads 1/4 of the data" in printed and printed.endswith("(0, 4)\n")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, ROOT / "examples/make_corpus.py", folder, str(COUNT)], check=True, timeout=120)
    for split in ("train", "valid"):
        streamload.convert(folder / f"{split}.jsonl", folder / split, shard_size=4)
    return folder


def train_on_two_nodes(demo, address, hosts, epochs):
    common = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", address, "--master-port", free_port()]
    script = [ROOT / "examples/train_ctc.py", demo / "train", demo / "valid", "--epochs", epochs, "--max-duration", 12]
    with (
        torchrun(*common, "--node-rank", 0, *script, **hosts[0]) as first,
        torchrun(*common, "--node-rank", 1, *script, **hosts[1]) as second,
    ):
        rates = [float(rate) for rate in re.findall(r"error rate ([\d.]+)%", output(first))]
        output(second)
    assert len(rates) == epochs + 1
    return rates


def test_two_nodes_on_loopback_learn(demo):
    rates = train_on_two_nodes(demo, "127.0.0.1", [{}, {}], 3)
    assert rates[0] > 80 and rates[-1] < 30


@pytest.fixture
def namespaces():
    names = [f"sl-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add node type veth peer name node netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} addr add 10.77.0.{number}/24 dev node"]
            commands += [f"-n {name} link set {link} up" for link in ("node", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [{"prefix": ["ip", "netns", "exec", name], "interface": "node"} for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_nodes_in_network_namespaces(demo, namespaces):
    rates = train_on_two_nodes(demo, "10.77.0.1", namespaces, 1)
    assert rates[1] != rates[0]


def logged(run):
    """The steps of each attempt, by the step that it started from."""
    attempts = {}
    for path in run.glob("ids-from-*.jsonl"):
        lines = path.read_text().split("\n")[:-1]
        attempts.setdefault(int(path.name.split("-")[2]), []).extend(map(json.loads, lines))
    return dict(sorted(attempts.items()))


def test_a_killed_rank_loses_and_repeats_nothing(demo, tmp_path):
    """The first kill is met by torchrun's own restart; after the second, the run goes on with three ranks."""
    script = [ROOT / "examples/train_resumable.py", demo / "train", tmp_path, "--epochs", 2, "--save-every", 7]
    script += ["--max-duration", 6, "--workers", 1]

    def local():
        return ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]

    def kill_a_rank_in_attempt(number):
        def steps():
            return next(iter(list(logged(tmp_path).values())[number:]), [])

        assert wait_until(lambda: len(steps()) >= 20, 100)
        os.kill(steps()[-1]["pid"], signal.SIGKILL)

    with torchrun(*local(), "--nproc-per-node", 2, "--max-restarts", 1, *script) as process:
        kill_a_rank_in_attempt(0)
        kill_a_rank_in_attempt(1)
        process.communicate(timeout=100)
    assert process.returncode and torch.load(tmp_path / "checkpoint.pt")["loader"]["epoch"] == 0
    with torchrun(*local(), "--nproc-per-node", 3, *script) as process:
        output(process)

    attempts = logged(tmp_path)
    assert len(attempts) == 3
    ends = [*list(attempts)[1:], float("inf")]  # an attempt counts up to the checkpoint that the next one loaded
    counted = [step for steps, end in zip(attempts.values(), ends) for step in steps if step["step"] <= end]
    for epoch in range(2):
        names = [name for step in counted if step["epoch"] == epoch for name in step["ids"]]
        assert sorted(names) == [f"train-{number:05d}" for number in range(COUNT)]


def test_enhancement_trains_on_real_speech_with_several_fields(samples, tmp_path):
    script = ROOT / "examples/train_enhancement.py"
    subprocess.run(
        [sys.executable, script, "prepare", samples / "speech", tmp_path, "--pairs", "200"], check=True, timeout=120
    )
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with torchrun(*launch, script, "train", tmp_path, "--epochs", 2) as process:
        after, before = re.findall(r"error (\S+) dB, against the mixtures' (\S+) dB", output(process))[-1]
    assert float(after) < float(before) - 5
