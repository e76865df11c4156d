"""After a check every file is as it was, and while it runs the script sees what it would alone."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import pytest

from tests.check.runner.helpers import Check, beside, environment, make, script, snapshot

PYTHON = [
    "open('run/a.pt', 'w').write('new')",
    "Path('run/a.pt').write_bytes(b'new'); Path('run/new.pt').touch()",
    "with open('run/a.pt', 'a') as f: f.write('more'); f.flush(); os.fsync(f.fileno())",
    "with open('run/a.pt', 'r+b') as f: f.write(b'X')",
    "with open('run/a.pt', 'ab') as f: np.save(f, np.ones(3))",
    "with open('run/a.pt', 'a') as f: f.write('x' * 2**23); f.flush(); f.write('y')",
    "f = open('run/a.pt', 'a', 1); os.rename('run/a.pt', 'run/a.1'); f.write('rotated\\n')",
    "io.FileIO('run/a.pt', 'w').write(b'new'); assert isinstance(sys.stdin.buffer.raw, io.FileIO)",
    "os.write(os.open('run/a.pt', os.O_WRONLY), b'X')",
    "open('run/a.pt', 'w', opener=os.open).write('new')",
    "os.truncate('run/a.pt', 1); os.chmod('run/b.pt', 0o600); os.utime('run/sub/c.pt', (1, 1))",
    "m = np.memmap('run/a.pt', 'u1', 'r+'); open('other', 'w').close(); m[0] = 7; m.flush()",
    "open('link', 'w').write('through the link')",
    "os.remove('link'); os.symlink('run/b.pt', 'link')",
    "os.remove('hard'); os.link('run/a.pt', 'hard')",
    "shutil.rmtree('run')",
    "shutil.rmtree('run'); Path('run').write_text('now a file')",
    "os.remove('run/a.pt'); os.makedirs('run/a.pt/x'); Path('run/a.pt/x/y').touch()",
    "os.rename('run', 'old'); os.symlink('old', 'run'); open('run/a.pt', 'a').write('more')",
    "shutil.move('run', 'old'); os.mkdir('run'); open('old/sub/c.pt', 'a').write('more')",
    "os.replace('run/b.pt', 'run/a.pt'); os.rmdir('run/empty')",
    "fd, name = tempfile.mkstemp(dir='run'); os.write(fd, b'new'); os.replace(name, 'run/a.pt')",
    "shutil.copytree('run/sub', 'run', dirs_exist_ok=True); shutil.copy2('run/b.pt', 'run/a.pt')",
    "os.chmod('run/sub', 0o500); os.makedirs('new/deep'); os.chmod('new', 0o500)",
    "os.chdir('run/sub'); open('../a.pt', 'w').write('new'); os.chdir('../..')",
    "open(os.fsdecode(b'run/\\xff.pt'), 'w').write('new'); open('run/é.pt', 'w').write('new')",
    "os.mkfifo('run/pipe'); open(os.devnull, 'w').write('x')",
    "assert pickle.loads(pickle.dumps(open)) is open and shutil.rmtree.avoids_symlink_attacks",
]
CHILDREN = [
    "p = multiprocessing.get_context('fork').Process(target=spoil); p.start(); p.join()",
    "with multiprocessing.get_context('spawn').Pool(1) as p: p.map(os.remove, ['run/a.pt'])",
    "subprocess.run([sys.executable, '-c', SPOIL], env={}, check=True)",
    "os.environ['PYTHONPATH'] = '.'; subprocess.run([sys.executable, '-c', SPOIL], check=True)",
    "os.system(f'PYTHONPATH=. {sys.executable} -c \"{SPOIL}\"')",
    "subprocess.run([sys._base_executable, '-c', SPOIL], check=True)",
    "subprocess.run([sys.executable, '-Ic', 'import os,sys; os.remove(sys.argv[1])', 'run/a.pt'])",
    "subprocess.run(['rm', '-r', 'sub'], cwd='run', check=True)",
    "with open('run/a.pt', 'a') as f: p = subprocess.Popen('sleep .1; echo x', shell=1, stdout=f)"
    "\np.wait()",
    "os.waitpid(os.posix_spawnp('rm', ['rm', 'run/a.pt'], os.environ), 0)",
]
SHELL = [
    "rm -rf run/*",
    "rm -rf run && mkdir -p run/x/y && echo new > run/x/y/z",
    "echo new > run/a.pt; echo more >>run/b.pt; ls nothing 2> run/errors",
    "cp run/a.pt run/b.pt && cp -r run/sub copy && cp run/a.pt run/sub",
    "mv run old && echo more >> old/a.pt",
    "mv run/*.pt run/sub/",
    "cd run && rm a.pt && (cd sub; : > c.pt) && touch b.pt",
    'D=run; for f in $D/*.pt; do rm "$f"; done',
    "ls run/*.pt | tail -n 1 | xargs rm",
    "rm $(ls run/*.pt | head -1)",
    "find run -name '*.pt' -delete",
    "find run -name c.pt -exec truncate -s 1 {} +",
    "echo new | tee run/a.pt 'run/with space' > /dev/null",
    "sed -i.bak s/old/new/ run/a.pt && gzip -n run/b.pt",
    "ln -sfn run/b.pt link; chmod -R go-r run; dd if=run/b.pt of=run/a.pt 2>/dev/null",
    "tar xf old.tar",
    "sh clean.sh run",
    "bash -c 'rm run/{a,b}.pt'",
    "perl -e 'open F, q(>), $ARGV[0]; print F 1' run/a.pt",
]
NATIVE = [
    "torch.save(torch.ones(2), 'run/a.pt'); torch.save(1, Path('run/new.pt'))",
    "torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), 'run/a.pt')",
    "torch.jit.script(torch.nn.ReLU()).save('run/a.pt')",
    "safetensors.torch.save_file({'x': torch.ones(2)}, 'run/a.pt')",
    "with h5py.File('run/a.pt', 'w') as f: f['x'] = 1",
    "with h5py.File('data.h5', 'a') as f: f['x'] = 1\nassert len(h5py.File('data.h5')) == 2",
    "cv2.imwrite('run/a.png', np.ones((8, 8), 'u1'))",
    "v = cv2.VideoWriter('run/a.avi', cv2.VideoWriter.fourcc(*'MJPG'), 1, (8, 8))"
    "\nv.write(np.ones((8, 8, 3), 'u1')); v.release()",
    "with av.open('run/a.avi', 'w') as v:\n s = v.add_stream('mpeg4', 1); s.width = s.height = 16"
    "\n v.mux(s.encode(av.VideoFrame.from_ndarray(np.ones((16, 16, 3), 'u1')))); v.mux(s.encode())",
    "torchvision.io.write_png(torch.ones(1, 8, 8, dtype=torch.uint8), 'run/a.png')",
    "d = sqlite3.connect('data.db'); d.execute('pragma journal_mode=wal')"
    "\nd.execute('insert into t values (2)'); d.commit()"
    "\nassert sqlite3.connect('file:data.db?mode=ro', uri=True).execute('select sum(x) from t')"
    ".fetchone() == (3,); Path('done').touch()",
    "os.remove('data.db'); d = sqlite3.connect('data.db'); d.execute('create table t (y)')"
    "\nd.execute('insert into t values (2)')",
    "d = sqlite3.connect('data.new'); d.execute('create table t (x)')"
    "\ne = sqlite3.connect('data.new'); d.execute('create table u (x)'); e.execute('drop table u')",
]
RUN_CASES = """
    import io, json, multiprocessing, pickle, shutil, sqlite3, subprocess, tempfile, zlib
    from pathlib import Path
    SPOIL = "open('run/a.pt', 'w').write('new')"
    def spoil():
        exec(SPOIL)
    def content(path):
        return zlib.crc32(path.read_bytes()) if path.is_file() else None
    if __name__ == "__main__":
        import numpy as np
        exec(sys.argv[2])
        top, seen, kept = os.getcwd(), {}, []
        for number, case in enumerate(json.loads(Path(sys.argv[1]).read_text())):
            os.chdir(f"{top}/{number}")
            exec(case, globals(), variables := {})
            kept.append(variables)
            # It writes to copies, which another hard link, or a database's own path, does not show.
            paths = [x for x in Path().rglob("*") if not x.name.startswith(("data.", "hard"))]
            seen[case] = sorted((str(x), x.lstat().st_mode, content(x)) for x in paths)
        print(json.dumps(seen), flush=True)
        meet()
        os.kill(os.getpid(), 9)
"""


def make_case(folder):
    names = ("a.pt", "b.pt", "sub/c.pt", "a.png", "a.avi")
    make({f"{folder}/run/{x}": f"old {x}" for x in names})
    (folder / "run/empty").mkdir()
    (folder / "link").symlink_to("run/a.pt")
    (folder / "hard").hardlink_to(folder / "run/b.pt")
    (folder / "clean.sh").write_text('# it\'s tidy\nset -e\nrm -r "$1/sub"\n')
    shutil.make_archive(folder / "old", "tar", folder, "run")
    (folder / "run/a.pt").write_text("old, but newer than the archive")


def run_cases(cases, imports="", prepare=lambda folder: None):
    """Run each case in a folder of its own, alone and under the check, which the script kills."""
    Path("cases").mkdir()
    for number in range(len(cases)):
        make_case(Path(f"cases/{number}"))
        prepare(Path(f"cases/{number}"))
    make({"cases.json": json.dumps(cases)})
    command = [Path(script(RUN_CASES)).resolve(), Path("cases.json").resolve(), imports]
    subprocess.run(["cp", "-a", "cases", "alone"], check=True)
    alone = subprocess.run([sys.executable, *command], cwd="alone", input=b"", capture_output=True)
    assert alone.stdout, alone.stderr.decode()
    os.chdir("cases")
    before = snapshot()
    check = Check(*command)
    seen = json.loads(check.wait_for_meeting()[-1])
    report, after = check.finish(), snapshot()
    differences = {x for x in before | after if before.get(x) != after.get(x)}
    assert {cases[int(Path(x).parts[0])]: x for x in differences} == {}
    assert seen == json.loads(alone.stdout.splitlines()[0])
    assert "SIGKILL" in report["reason"] and not list(beside("state").rglob(".amp_zoo_saved"))
    return report


def test_python_its_children_and_the_shell_change_no_file_for_good():
    report = run_cases(PYTHON + CHILDREN + [f"os.system({x!r})" for x in SHELL])
    files = Path(report["files"])
    assert (files / "0/run/a.pt").read_text() == "new" and not files.is_relative_to(Path.cwd())
    (note,) = report["notes"]
    assert "-Ic` ignores PYTHONPATH" in note


@pytest.mark.slow
def test_native_writers_change_no_file_for_good():
    def prepare(folder):
        with h5py.File(folder / "data.h5", "w") as file:
            file["old"] = 1
        database = sqlite3.connect(folder / "data.db")
        database.executescript("create table t (x); insert into t values (1)")
        database.close()

    # TorchScript stores a random id, so its files differ between two runs.
    cases = [f"{x}; open('run/a.pt', 'r+').truncate(2)" if "jit" in x else x for x in NATIVE]
    imports = "import av, cv2, h5py, safetensors.torch, torch, torchvision"
    assert run_cases(cases, imports, prepare)["notes"] == []


def test_downloads_stay_and_nothing_else_does_wherever_it_is():
    cache, outside = beside("cache"), beside("outside")
    make({cache / "mine/best.pt": "old", outside / "best.pt": "old", "source/set.txt": "data"})
    shutil.make_archive("source/set", "zip", "source", "set.txt")
    with Path("huge.bin").open("wb") as file:
        file.truncate(2**40)  # which no disk could hold a copy of
    script(f"""
        from pathlib import Path
        from torchvision.datasets.utils import extract_archive
        import urllib.request
        os.makedirs("data/raw")
        urllib.request.urlretrieve(Path("source/set.zip").resolve().as_uri(), "data/raw/set.zip")
        extract_archive("data/raw/set.zip")
        os.makedirs("{cache}/huggingface/hub")
        for name in ("huggingface/hub/blob", "mine/weights", "mine/best.pt"):
            Path("{cache}", name).write_text("new")
        Path("{outside}/best.pt").write_text("new")
        os.system("head -c 1 huge.bin; du huge.bin; cksum --version huge.bin")
    """)
    report = Check("train.py", XDG_CACHE_HOME=str(cache)).finish()
    Path("huge.bin").unlink()
    kept = {str(x.relative_to(cache)): x.read_text() for x in cache.rglob("*") if x.is_file()}
    assert kept == {"huggingface/hub/blob": "new", "mine/weights": "new", "mine/best.pt": "old"}
    assert sorted(x.name for x in Path("data/raw").iterdir()) == ["set.txt", "set.zip"]
    assert (outside / "best.pt").read_text() == "old"
    assert Path(report["files"], "_outside", *outside.parts[1:], "best.pt").read_text() == "new"
    (note,) = report["notes"]
    assert "`cksum` was given" in note and "too large" in note


@pytest.mark.slow
def test_files_on_another_file_system_than_the_undo_log_are_the_same_files_afterwards():
    if not Path("/dev/shm").is_dir():
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        make_case(Path(folder))
        before = snapshot(folder)
        script(f"import shutil; open('{folder}/hard', 'w'); shutil.rmtree('{folder}/run')")
        assert Path(Check("train.py").finish()["files"]).is_dir()
        assert snapshot(folder) == before and not Path("/dev/shm/.amp_zoo_saved").exists()


@pytest.mark.slow
def test_a_write_is_refused_if_the_old_file_cannot_be_set_aside():
    make({"best.pt": b"\0" * 2**22})
    script("""
        try:
            open("best.pt", "ab").write(b"more")
        except OSError as error:
            print(error)
    """)
    before = snapshot()
    as_if_full = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21)); "
        "runpy.run_module('amp_zoo.check', run_name='__main__')"
    )
    check = Check("train.py", python=("-c", as_if_full))
    (note,) = check.finish()["notes"]
    assert "refused a write" in note and check.output.startswith("[Errno 27] amp_zoo.check refused")
    assert snapshot() == before


@pytest.mark.slow
def test_read_only_files_and_folders_need_no_privileges():
    make({"locked/best.pt": "old", "run/best.pt": "old"})
    Path("locked").chmod(0o555)
    Path("run/best.pt").chmod(0o444)
    script("""
        open("locked/best.pt", "w").write("new")
        os.remove("run/best.pt")
        os.makedirs("new/deep")
        open("new/deep/file", "w").close()
        os.chmod("new/deep", 0)
        os.chmod("run", 0o500)
    """)
    if os.getuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("needs setpriv, to give up root's right to write anywhere")
    plain = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
    before, command = snapshot(), [*plain, sys.executable, "-m", "amp_zoo.check", "train.py"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert "Traceback" not in result.stderr and snapshot() == before, result.stdout


@pytest.mark.slow
def test_write_keeps_the_changes_and_the_trackers():
    make({"best.pt": "old"})
    script("open('best.pt', 'w').write(os.environ['WANDB_MODE'])")
    assert Check("--write", "train.py", WANDB_MODE="offline").finish()["files"] is None
    assert Path("best.pt").read_text() == "offline"
