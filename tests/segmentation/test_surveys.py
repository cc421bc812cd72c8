"""Many files: over tasks and devices, into one table, and through kills and full disks."""

import csv
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.cli import refusal, run_cli
from support.scenes import small_tiles, village

from layerzoo import io
from layerzoo.errors import UserError
from layerzoo.inference import labelling, segment_files
from layerzoo.inference.batch import Input
from layerzoo.inference.classify_files import ClassifyFiles
from layerzoo.inference.events import Advanced, Display, Finished
from layerzoo.inference.survey import Place, deal
from layerzoo.inference.table import Table
from layerzoo.inference.writer import WritingProcess

NAMES = [f"{number}.laz" for number in range(3)]
RESULTS = sorted([*NAMES, *(f"{name}.png" for name in NAMES)])


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for seed, name in enumerate(NAMES):
        io.write(folder / name, village(seed, side=10 + seed))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("layerzoo.inference.preview.preview_picture", lambda **_: b"")


def predict(*arguments):
    return run_cli("predict", *arguments, "--device", "cpu")


def rows_of(out):
    with open(out / "predictions.csv", newline="", encoding="utf-8-sig") as table:
        return [row["file"] for row in csv.DictReader(table)]


SRUN = {"SLURM_PROCID": "2", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    "env, place",
    [
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", **SRUN}, Place(5, 8, 1)),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "3"}, Place(2, 3, 1)),
        (SRUN, Place(2, 8, 1)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Place()),
        ({**SRUN, "SLURM_PTY_PORT": "1"}, Place()),
    ],
    ids=["torchrun in srun", "srun in salloc", "srun", "batch script", "interactive shell"],
)
def test_a_task_knows_its_place(env, place):
    assert Place.of(env) == place


def test_shares_are_even_in_bytes_in_whatever_order_the_files_come(tmp_path):
    inputs = [Input(tmp_path / str(size), tmp_path) for size in (9, 1, 2, 3, 4, 5, 30)]
    for item in inputs:
        item.path.write_bytes(bytes(int(item.path.name)))
    names = [[item.path.name for item in share] for share in deal(inputs, 3)]
    assert names == [["30"], ["9", "3"], ["1", "2", "4", "5"]]
    assert [share[::-1] for share in deal(inputs[::-1], 3)] == deal(inputs, 3)


def test_tasks_label_each_file_once(segmenter, scans, out, monkeypatch, no_pictures):
    monkeypatch.setenv("WORLD_SIZE", "4")
    said = ""
    for rank in range(4):  # One after another, so that each finds the results of the others.
        monkeypatch.setenv("RANK", str(rank))
        outcome = predict(segmenter, scans, "--out", out, "--skip-existing")
        assert outcome.status == 0 and len(outcome.out.splitlines()) == (rank < 3)
        said += outcome.out
    assert said.count("points labelled") == 3 and sorted(os.listdir(out)) == RESULTS


@pytest.mark.slow
def test_devices_share_the_files(classifier, objects, out, device):
    files = sorted(map(str, objects.glob("*/test/*")))
    devices = "2" if device.type == "cpu" else "0,0"
    arguments = *files, "missing.ply", "--out", out, "--device", device, "--devices", devices
    outcome = run_cli("predict", classifier, *arguments)
    assert outcome.status == 2 and "1 of 5 files failed" in outcome.err
    assert sorted(rows_of(out)) == files and not multiprocessing.active_children()


def test_runs_add_to_the_table(classifier, objects, out):
    files = sorted(map(str, objects.glob("*/test/*")))
    predict(classifier, *files[:2], "--out", out)
    # As a spreadsheet saves it: with a byte order mark, and no last line break.
    table = out / "predictions.csv"
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes().rstrip())
    predict(classifier, *files[1:], "--out", out)
    assert rows_of(out) == files
    table.write_text("my,own,notes\n")
    assert "not as layerzoo wrote it" in refusal("predict", classifier, files[0], "--out", out)
    assert table.read_text() == "my,own,notes\n"


def test_a_table_keeps_what_its_user_made_of_it(tmp_path):
    table = Table(tmp_path / "predictions.csv")
    typed = "Survey 3\nClass;File;Confidence;note\nrod;a.ply;0,91;rusty\nrod;=b.ply;0,8;\n \n;Total"
    table.path.write_text(typed, encoding="utf-16")
    table.tidy()
    assert Path("=b.ply") in table and Path("Total") not in table
    table.add(Path("a.ply"), "plate", 0.5)
    table.add(Path("c;é.ply"), "-rod", 1)
    table.tidy()
    assert table.path.read_text(encoding="utf-8-sig").splitlines() == [
        *("Survey 3", "Class;File;Confidence;note", "plate;a.ply;0.5000;rusty"),
        *("rod;'=b.ply;0,8;", ";Total", '\'-rod;"c;é.ply";1.0000;'),
    ]


@pytest.mark.parametrize(
    ("note", "encoding"),
    [("rouillé", "utf-8-sig"), ("rouillé", "cp1252"), ("ржавый", "cp1251"), ("錆、", "cp932")],
)
def test_a_table_keeps_the_bytes_of_its_users_words(tmp_path, note, encoding):
    table = Table(tmp_path / "predictions.csv")
    saved = f"file,class,confidence,note\r\na.ply,rod,0.9,{note}\r\n".encode(encoding)
    table.path.write_bytes(saved)
    table.tidy()
    table.add(Path("é.ply"), "rod", 1)
    table.tidy()
    assert table.path.read_bytes() == saved + "é.ply,rod,1.0000,\r\n".encode()
    assert Path("é.ply") in table
    table.path.write_text("file,class,confidence\né.ply,rod,1", encoding="cp1252")
    table.tidy()
    assert Path("é.ply") in table
    table.add(Path("é.ply"), "plate", 1)
    table.tidy()
    assert table.path.read_text("cp1252") == "file,class,confidence\né.ply,plate,1.0000\n"


def test_a_table_keeps_its_mark_beside_words_in_a_code_page(tmp_path):
    table = Table(tmp_path / "predictions.csv")
    saved = "file,class,confidence\r\né.ply,rod,1,".encode("utf-8-sig") + b"rouill\xe9\r\n"
    table.path.write_bytes(saved)
    table.tidy()
    assert Path("é.ply") in table and table.path.read_bytes() == saved


def test_a_row_is_saved_before_it_is_reported_and_another_run_may_come_between(
    classifier, objects, out, monkeypatch
):
    first, second, other = sorted(map(str, objects.glob("*/test/*")))[:3]
    run, seen = ClassifyFiles.run, []

    def watched(job, predictor, share, tell):
        def watch(event):
            if isinstance(event, Finished):
                seen.append(rows_of(out))
                monkeypatch.undo()
                predict(classifier, other, "--out", out)
            tell(event)

        run(job, predictor, share, watch)

    monkeypatch.setattr(ClassifyFiles, "run", watched)
    assert predict(classifier, first, second, "--out", out).status == 0
    assert seen == [[first], [first, other, second]] and rows_of(out) == seen[1]


def test_sigterm_loses_only_the_file_in_progress(segmenter, scans, out, monkeypatch, no_pictures):
    run, calls = labelling.voxel_probabilities, []

    def stopped_in_the_second(*arguments):
        calls.append(None)
        while len(calls) == 2:
            if (out / NAMES[0]).exists() and list(out.glob(".*.partial")):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.01)
        return run(*arguments)

    monkeypatch.setattr(labelling, "voxel_probabilities", stopped_in_the_second)
    outcome = predict(segmenter, scans, "--out", out)
    assert outcome.status == 143 and "--skip-existing" in outcome.err
    assert sorted(os.listdir(out)) == RESULTS[:2]
    assert predict(segmenter, scans, "--out", out, "--skip-existing").out.count("labelled") == 2


def test_what_sigkill_left_is_cleared_away(segmenter, scans, out, no_pictures):
    script = (
        "import os, pathlib, sys; from layerzoo.atomic import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, out / NAMES[1]])
    assert len(os.listdir(out)) == 1
    predict(segmenter, scans, "--out", out, "--skip-existing")
    assert sorted(os.listdir(out)) == RESULTS


def test_workers_end_with_a_killed_parent():
    script = (
        "import multiprocessing as m, os, time; from layerzoo.processes import end_with_parent\n"
        "def work(): end_with_parent(); time.sleep(60); print('outlived it')\n"
        "for _ in 'ab': m.get_context('fork').Process(target=work).start()\n"
        "os.kill(os.getpid(), 9)"
    )
    # The pipe stays open for as long as a worker lives.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout == b""


def test_a_full_disk_stops_one_file_and_no_other(segmenter, scans, out, monkeypatch, no_pictures):
    small_tiles(monkeypatch, chunk=100, tile=100)
    write = segment_files.write_result

    def full_at_the_first(plan, parts):
        if plan.target.name == NAMES[0]:
            raise UserError(f"can't write {plan.target}: No space left on device")
        write(plan, parts)

    monkeypatch.setattr(segment_files, "write_result", full_at_the_first)
    outcome = predict(segmenter, scans, "--out", out)
    assert outcome.status == 2 and "No space left" in outcome.err
    assert sorted(os.listdir(out)) == RESULTS[2:]


@pytest.mark.slow
def test_the_writing_process_survives_a_failure_on_either_side(scans, out):
    plan = io.plan_copy(scans / NAMES[0], out / NAMES[0], {"classification": np.uint8([1, 9])})
    codes = np.resize(np.uint8([1, 9, 9]), 200)

    def failing():
        yield {"classification": codes[:50]}
        raise UserError("ours")

    writer = WritingProcess()
    try:
        with pytest.raises(UserError, match="ours"):
            writer.write(plan, failing())
        with pytest.raises(io.FileFormatError, match="more values"):
            writer.write(plan, [{"classification": codes}] * 4)
        assert not os.listdir(out)
        writer.write(plan, [{"classification": part} for part in np.split(codes, 4)])
    finally:
        writer.close()
    assert np.array_equal(io.read(plan.target).fields["classification"], codes)


def test_one_bar_shows_the_pace_and_the_time_left(scans, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    done, busy = (Input(scans / name, scans) for name in NAMES[:2])
    with Display([done, busy]) as display:
        display(Finished(done, "already done"))
        for step in (1, 2):
            time.sleep(0.01)
            display(Advanced(busy, step / 4, step * 1000))
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("1 of 2 files", "50%", "points/s", "0:00:0"))
