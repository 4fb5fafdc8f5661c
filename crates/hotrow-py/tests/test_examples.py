"""Runs the Python examples, and the code in the manual."""

import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import hotrow.torchrec
import torch
from support import close

EXAMPLES = Path(__file__).parents[3] / "examples/python"


def run(*command):
    outcome = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=600, check=False)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


def test_the_dlrm_has_fbgemms_losses_with_only_the_import_changed(tmp_path):
    """The example runs on the GPU, if there is one."""
    ours, theirs = EXAMPLES / "dlrm.py", tmp_path / "dlrm.py"
    head, tail = ours.read_text().split("from hotrow.torch import")
    assert "hotrow" not in tail
    theirs.write_text(head + "from fbgemm_gpu.split_table_batched_embeddings_ops_training import" + tail)
    found, expected = (
        torch.tensor([float(line.split()[-1]) for line in run(script).splitlines()]) for script in (ours, theirs)
    )
    assert len(found) == 100
    close(found, expected, atol=1e-4, rtol=0)
    assert found[-10:].mean() < found[:10].mean() - 0.05


def test_the_sequence_recommender_has_pytorchs_losses_with_two_lines_changed(tmp_path):
    ours, theirs, ratings = EXAMPLES / "next_item.py", tmp_path / "next_item.py", tmp_path / "ratings.csv"
    changed, count = re.subn(r"(?m)^from hotrow\.torch", "from torch", ours.read_text())
    theirs.write_text(changed)
    # Each user watches a run of consecutive films. The file is as a spreadsheet saves it.
    lines = [f"{user},{(37 * user + time) % 200},4.0,{time}" for user in range(100) for time in range(user % 70 + 1)]
    ratings.write_text("\r\n".join(["userId,movieId,rating,timestamp", *lines, ",,,", ""]), "utf-8-sig")
    found, expected = (
        [line.split() for line in run(script, ratings, "--epochs=5").splitlines()] for script in (ours, theirs)
    )
    close(*([float(words[3]) for words in each] for each in (found, expected)), atol=1e-3, rtol=0)
    assert count == 2 and float(found[-1][-1]) > 0.8


def losses_under_torchrun(ranks, script, *arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    lines = run(*launcher, script, "--rows=1000", *arguments).splitlines()
    return torch.tensor([float(line.split()[-1]) for line in lines if line.startswith("step")])


def test_the_torchrec_dlrm_learns_and_resumes_under_torchrecs_own_sharder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ours, theirs, log = EXAMPLES / "torchrec_dlrm.py", tmp_path / "theirs.py", tmp_path / "log.tsv"
    theirs.write_text(
        ours.read_text().replace("from hotrow.torchrec import", "from torchrec.distributed.embeddingbag import")
    )
    unbroken = losses_under_torchrun(2, ours, "--steps=40")
    assert unbroken[-10:].mean() < unbroken[:10].mean() - 0.05
    # The generated log, as a spreadsheet would save it.
    lines = itertools.islice(runpy.run_path(ours)["generated_lines"](), 40 * 256 + 9)
    log.write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    checkpoint = log, "--checkpoint", tmp_path / "checkpoint"
    resumed = [losses_under_torchrun(2, ours, *checkpoint, "--steps=30"), losses_under_torchrun(1, theirs, *checkpoint)]
    close(torch.cat(resumed), unbroken, atol=1e-4)


def run_page(name):
    page, names = (EXAMPLES.parents[1] / "docs" / name).read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)  # noqa: S102
    return names


def test_the_plain_loop_in_the_manual_trains():
    names = run_page("pytorch-nn.md")
    assert names["losses"][-1] < names["losses"][0] / 2
    assert names["optimizers"][0].state_dict()["state"][0]["step"] == 20


def test_the_torchrec_page_trains_hotrows_table():
    try:
        [tables] = hotrow.torchrec.local_tables(run_page("torchrec.md")["model"])
    finally:
        torch.distributed.destroy_process_group()
    close(tables.get_weights("item", [7, 42, 0])[:, 0], torch.tensor([-0.2, -0.1, 0]), atol=1e-3)


def test_the_keys_page_admits_one_key():
    assert run_page("keys.md")["users"].keys().tolist() == [-7]


def test_the_serving_page_answers_from_a_checkpoint():
    names = run_page("serving.md")
    rows = names["reader"](torch.tensor([7, 42]))
    close(names["pooled"], torch.stack([rows.sum(0), rows[0]]))
    assert rows.std() > 0.5


def test_the_page_on_fresh_servers_runs_with_its_commands(tmp_path, monkeypatch, capfd):
    page, names = (EXAMPLES.parents[1] / "docs" / "fresh-servers.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
        exec(code, names) if language == "python" else subprocess.run(["sh", "-ec", code], check=True)  # noqa: S102
    assert (names["reader"].catch_up("changes"), names["newer"].steps) == (1, 60)
    keys = names["items"].keys()
    assert torch.equal(names["reader"](keys), names["newer"](keys))
    close(names["newer"](keys), names["items"].get_weights(keys), atol=0.03)
    printed = capfd.readouterr().out
    assert printed.count("all sound") == 5 and "number 4 of run" in printed and "wrote served.safetensors" in printed


def test_the_code_in_the_manual_runs(capsys):
    names = run_page("pytorch.md")
    assert (names["pooled"].shape, names["probabilities"].shape) == ((2, 16), (2000,))
    assert "log loss" in capsys.readouterr().out
