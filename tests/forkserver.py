"""Starts Python programs as forks of a process that has already imported their libraries.

A fork is a real child of whoever asked for it, with its own environment, output, signals and exit
code. It gets a server of its own, so the ranks and jobs that it starts are forks too. Only this
checkout's own commands find any of trainkeel imported. Linux only.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "fork server"  # as ps shows it
SECONDS_TO_IMPORT = 250
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36

# A fork would miss a change to these, since Python or a library reads them as it starts.
READ_AT_IMPORT = (
    *("PYTHON", "LD_", "LC_", "LANG", "OMP_", "MKL_", "OPENBLAS_", "TQDM_", "HF_"),
    *("JAX_", "FLAX_", "XLA_", "TF_", "TF2_", "TPU_", "CUDA_", "TORCH_", "TORCHDYNAMO"),
)
SET_BY_THE_FORK = ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")
# What trainkeel's worker sets before it imports a framework.
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "TORCH_CPP_LOG_LEVEL": "ERROR", "TF_ENABLE_ONEDNN_OPTS": "0"}
# What every job imports of trainkeel. A module that is run by -m can't be among them.
CORE = ("cli", "jobs.train_job", "jobs.eval_job", "jobs.predict_job", "cluster.watchdog", "safety")

_read_the_environment = set()


def read_at_import(env):
    return {
        k: v for k, v in env.items() if k.startswith(READ_AT_IMPORT) and k not in SET_BY_THE_FORK
    }


class Server:
    """The asking side."""

    def __init__(self, line, env):
        self._line, self._settings = line, read_at_import(env)
        self._lock = threading.Lock()

    @classmethod
    def start(cls, libraries, env):
        """Returns when it is ready. It ends with this process, however that ends."""
        ours, theirs = _socket_pair()
        with theirs, tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), *libraries],
                env=env | {"PYTHONPATH": ""},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
            atexit.register(lambda: (process.kill(), process.wait()))
            theirs.close()
            ours.settimeout(SECONDS_TO_IMPORT)
            if not ours.recv(16):
                output.seek(0)
                raise RuntimeError(f"The fork server didn't start:\n{output.read().decode()}")
        return cls(ours, env)

    def suits(self, env):
        return read_at_import(env) == self._settings

    def fork(self, args, env, cwd, stdout, stderr, start_new_session=False, process_group=None):
        """`args` are the interpreter's: [-P] SCRIPT or [-P] -m MODULE, and then the program's."""
        request = {
            "args": args,
            "env": dict(env),
            "cwd": str(cwd),
            "session": start_new_session,
            "group": process_group,
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "parent": os.getpid(),
        }
        with self._lock:
            _prctl(PR_SET_CHILD_SUBREAPER, 1)  # the fork is made an orphan, and so becomes ours
            try:
                files = [stdout.fileno(), stderr.fileno()]
                socket.send_fds(self._line, [json.dumps(request).encode()], files)
                return Fork(int(self._line.recv(16)), args)
            finally:
                _prctl(PR_SET_CHILD_SUBREAPER, 0)


class Fork:
    """As much of subprocess.Popen as a process without pipes needs."""

    def __init__(self, pid, args):
        self.pid, self.args, self.returncode = pid, args, None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(line):
    """Returns only in a fork: its request, once its process is as the request says."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Ctrl-C is for the programs
    _prctl(PR_SET_NAME, NAME.encode())
    while True:
        message, files = b"", []
        with suppress(ConnectionError):
            message, files, _, _ = socket.recv_fds(line, 2**18, 2)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            break
        os.waitpid(middle, 0)
        for file in files:
            os.close(file)
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    request = json.loads(message)
    if os.getppid() != request["parent"]:  # it has died meanwhile
        os._exit(1)
    if request["session"]:
        os.setsid()
    if request["group"] is not None:
        os.setpgid(0, request["group"])

    ours, theirs = _socket_pair()
    if not os.fork():
        for file in (line.detach(), ours.detach(), *files):
            os.close(file)
        return _serve(theirs)
    theirs.close()
    _prctl(PR_SET_NAME, b"python")
    for target, file in enumerate(files, 1):
        os.dup2(file, target)
        os.close(file)
    with line:
        line.send(str(os.getpid()).encode())
    return request, ours


def forking_popen(find_server):
    """A Popen that forks `python -P -m trainkeel...` from `find_server(env)`, where a fork can."""
    understood = {"env", "stdin", "stdout", "stderr", "start_new_session", "process_group"}
    owner = os.getpid()

    class Popen(subprocess.Popen):
        def __new__(cls, args=(), *more, **options):
            files = options.get("stdout", sys.__stdout__), options.get("stderr", sys.__stderr__)
            env = options.get("env") or os.environ
            if (
                isinstance(args, list)
                and args[:3] == [sys.executable, "-P", "-m"]
                and args[3].startswith("trainkeel.")
                and not more
                and options.keys() <= understood
                and options.get("stdin") == subprocess.DEVNULL
                and all(hasattr(file, "fileno") for file in files)
                and os.getpid() == owner
                and (server := find_server(env))
            ):
                session, group = options.get("start_new_session"), options.get("process_group")
                return server.fork(args[1:], env, os.getcwd(), *files, session, group)
            return super().__new__(cls)

    return Popen


def _import(libraries):
    """Returns the variables that they set."""
    before = QUIET | dict(os.environ)
    os.environ.update(before)
    gc.disable()
    for name in libraries:
        with suppress(ModuleNotFoundError):  # then a program that needs it fails by itself
            importlib.import_module(name)
    _import_trainkeel()
    _warm_up_hydra()
    gc.freeze()  # a collection in a fork would copy every page
    gc.enable()
    assert threading.active_count() == 1, "a fork would lose these threads"
    if bridge := sys.modules.get("jax._src.xla_bridge"):
        assert not bridge.backends_are_initialized(), "a fork can't use its parent's JAX backend"
    return {name: value for name, value in os.environ.items() if name not in before}


def _import_trainkeel():
    """Notes the modules that read the environment as they load, which a fork runs again."""
    kind, path = type(os.environ), sys.path[:]
    read = kind.__getitem__

    def watched(environ, name):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        module = next(frame for frame in frames if frame.f_code.co_name == "<module>")
        if name.startswith("TRAINKEEL_"):
            _read_the_environment.add(module.f_globals["__name__"])
        return read(environ, name)

    sys.path.insert(0, str(ROOT / "src"))
    kind.__getitem__ = watched
    for name in CORE:
        with suppress(ModuleNotFoundError):
            importlib.import_module(f"trainkeel.{name}")
    kind.__getitem__, sys.path[:] = read, path


def _warm_up_hydra():
    """Its two grammars build their automata as they first meet each kind of text."""
    import hydra
    from omegaconf import OmegaConf

    overrides = ["+a.b=[1,2]", "++c=1e-3", "seed=10", "+d='${seed}/x'", "+e=0.5", "+f=/a-b/c_0.d"]
    overrides += ["+g=null", "+h._target_=a.B", "+i=true", "+j=${oc.env:HOME,x}", "~train.steps"]
    with suppress(Exception), hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)


def _keep_or_forget_trainkeel(program):
    """Any other program may import another copy, or set variables before it imports this one."""
    found = PathFinder.find_spec("trainkeel")
    is_ours = found and found.origin == sys.modules["trainkeel"].__file__
    if is_ours and (
        program.startswith("trainkeel")
        or Path(program).resolve() in (ROOT / "train.py", ROOT / "eval.py")
    ):
        for name in _read_the_environment:
            importlib.reload(sys.modules[name])
    else:
        for name in [name for name in sys.modules if name.partition(".")[0] == "trainkeel"]:
            del sys.modules[name]


def _reseed():
    """Else unseeded code would draw the same in every fork. `random` reseeds itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(args):
    """As the interpreter would."""
    safe_path = args[0] == "-P"
    program, *rest = args[safe_path:]
    first = os.getcwd() if program == "-m" else os.path.dirname(os.path.realpath(program))
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, given), *sys.path])  # each once, as by site
    sys.path[:0] = [] if safe_path else [first]
    importlib.invalidate_caches()
    _keep_or_forget_trainkeel(rest[0] if program == "-m" else program)
    if program == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = [program, *rest]
        runpy.run_path(program, run_name="__main__")


def _socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _prctl(option, value):
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def main():
    line = socket.socket(fileno=int(sys.argv[1]))
    set_by_libraries = _import(sys.argv[2:])
    sys.stdout.flush()
    line.send(b"ready")
    request, own_line = _serve(line)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(set_by_libraries | request["env"])
    tempfile.tempdir = None  # it follows from the environment
    os.fsync = lambda descriptor: None  # tests kill processes, and never the machine
    _reseed()
    if (jax := sys.modules.get("jax")) and (devices := os.environ.get("JAX_NUM_CPU_DEVICES")):
        jax.config.update("jax_num_cpu_devices", int(devices))
    own = Server(own_line, os.environ)
    subprocess.Popen = forking_popen(lambda env: own if own.suits(env) else None)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    _run(request["args"])


if __name__ == "__main__":
    main()
