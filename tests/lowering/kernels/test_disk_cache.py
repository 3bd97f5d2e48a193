"""Each test forks its processes from one that has imported the package, which takes longer than a build."""

import os
import textwrap
import time

import pytest

from sparse_dispatch.lowering.kernels import build, disk_cache
from support import run_python

PRELUDE = """
import os, shutil, sys, traceback, warnings, filelock, torch, sparse_dispatch as sd
from pathlib import Path
from sparse_dispatch.lowering.kernels import build, disk_cache

torch.set_num_threads(1)
cache, log = disk_cache.folder(), Path(os.environ["CXX"]).with_name("log")
a = torch.sparse_coo_tensor(torch.arange(9)[None], torch.ones(9), (9,), check_invariants=False)
sd.wrap(torch.nn.Identity())

def start(prepare=lambda: None):
    if pid := os.fork():
        return pid
    try:
        prepare()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert sd.wrap(a).sum() == 9
        print(*[str(w.message).replace(str(cache), "CACHE") + "\\n" for w in caught], sep="", end="", flush=True)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)

def builds(*processes, status=0):
    assert [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in processes] == [status] * len(processes)
    count = len(log.read_text())
    log.write_text("")
    return count
"""


@pytest.fixture
def run(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "compiler"
    log.touch()
    compiler.write_text(
        f'#!/bin/sh\nprintf . >> {log}\n{" ".join(build.compiler())} "$@" || exit\n'
        'for last; do :; done\n[ -z "$KILL" ] || { truncate -s 3000 "$last"; kill -9 $PPID; }\n'
    )
    compiler.chmod(0o755)
    return lambda script: run_python(
        PRELUDE + textwrap.dedent(script), SPARSE_DISPATCH_CACHE_DIR=tmp_path / "cache", CXX=compiler
    )


def test_eight_builders_a_killed_one_and_damaged_files(run):
    script = """
        assert builds(start(lambda: os.environ.update(KILL="1")), status=-9) == 1
        assert not list(cache.glob("*.so"))
        assert builds(*[start() for _ in range(8)]) == len(libraries := list(cache.glob("*.so"))) > 0
        assert builds(start()) == 0
        whole = libraries[0].read_bytes()
        for damaged in (b"", whole[:5000], whole[:4096] + bytes(4096) + whole[8192:]):
            libraries[0].write_bytes(damaged)
            assert builds(start()) == 1
    """
    assert run(script) == ""


def test_another_version_or_cpu_never_takes_these_kernels(run):
    script = """
        def upgrade():
            build.CSRC = disk_cache.CSRC = Path(shutil.copytree(build.CSRC, cache.with_name("csrc")))
            with open(build.CSRC / "runtime.h", "a") as header:
                header.write("\\n")

        def another_cpu():
            build.instruction_set = lambda: (16, ("-DANOTHER",))

        def another_torch():
            torch.__version__ = "3.0"

        count = builds(start())
        assert [builds(start(change)) for change in (upgrade, another_cpu, another_torch)] == [count] * 3
        assert count > builds(start()) == 0
    """
    assert run(script) == ""


def test_a_read_only_folder_serves_what_it_has(run):
    script = """
        def refuse_writes():  # permissions would not stop root
            def watch(event, arguments):
                writes = event in ("os.mkdir", "os.utime") or (event == "open" and arguments[2] & os.O_CREAT)
                if writes and str(arguments[0]).startswith(str(cache)):
                    raise OSError(30, "Read-only file system")

            sys.addaudithook(watch)

        count = builds(start(refuse_writes))
        assert count == builds(start()) > builds(start(refuse_writes)) == 0
    """
    assert run(script) == (
        "sparse_dispatch: cannot keep kernels in CACHE (Read-only file system), so each process builds its own. "
        "Set SPARSE_DISPATCH_CACHE_DIR to a writable folder.\n"
    )


def test_the_folder_is_bounded_and_keeps_the_files_of_others(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_LIBRARIES", 2)
    names = [f"sum-{n:032x}.so" for n in range(4)]
    scratch = [f"sum-{0:032x}.build{word}" for word in ("old", "new")]
    for age, name in enumerate([*names, "theirs.so"]):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, time.time() - age * 60))
    for name in scratch:
        (tmp_path / name).mkdir()
    os.utime(tmp_path / scratch[0], (0, 0))
    disk_cache._tidy(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*names[:2], scratch[1], "theirs.so"}
