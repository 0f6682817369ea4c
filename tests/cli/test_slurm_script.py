import os
import subprocess

from tests.helpers import ROOT


def test_slurm_script_starts_one_indexed_process_per_node(tmp_path):
    fake_programs = {
        "bin/scontrol": "printf 'node1\\nnode2\\n'",
        "bin/srun": 'shift 2; for n in 0 1; do SLURM_PROCID=$n "$@"; done',
        ".venv/bin/python": 'IFS="|"; echo "$*"',
    }
    for name, script in fake_programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NTASKS": "2"}
    environment["PATH"] = f"{tmp_path / 'bin'}:{os.defpath}"
    command = [ROOT / "launch" / "slurm.sh", "--workdir=my run"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == [
        "-m|phantom_jax.main|train|--workdir=my run|"
        f"--coordinator=node1:20007|--processes=2|--process={process_index}"
        for process_index in (0, 1)
    ]
