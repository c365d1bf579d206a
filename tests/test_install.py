import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(code, *prefix, executable=sys.executable, **options):
    return subprocess.check_output([*prefix, executable, "-c", code], text=True, **options).strip()


def test_the_ops_need_torch_alone():
    code = "import sys, normfast, torch; normfast.sample(torch.ones(1, 2)); print(*sys.modules)"
    assert not {"transformers", "peft", "pandas", "typer"} & set(python(code).split())


def test_train_is_callable_after_its_submodules_are_imported():
    import normfast.train.loop
    from normfast import train

    for function in (normfast.train, train):
        with pytest.raises(ValueError, match="steps"):
            function(steps=0)


@linux
@pytest.mark.parametrize("order", ["normfast, torch, sklearn.svm", "sklearn.svm, torch, normfast"])
def test_the_kernels_use_torchs_openmp_and_its_thread_count(order):
    code = f"""
import os, {order}
def runtimes():
    return {{line.split()[-1] for line in open("/proc/self/maps") if "omp" in line.split("/")[-1]}}
def new_threads(setting):
    torch.set_num_threads(setting)
    before = len(os.listdir("/proc/self/task"))
    normfast.sample(logits)
    return len(os.listdir("/proc/self/task")) - before
logits, loaded = torch.zeros(1, 5000).expand(64, -1), runtimes()
print(new_threads(1), new_threads(3), runtimes() == loaded)
torch.set_num_threads(4)
logits.exp()
print(new_threads(4))  # torch's own pool serves
"""
    assert python(code).split() == ["0", "2", "True", "0"]


@pytest.mark.full
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_an_older_cpu_draws_the_same_tokens(cpu, isa):
    code = """
import torch, normfast
logits = (torch.arange(8000) * 37 % 101 / 16).view(8, -1).half()
loss = normfast.scaled_cross_entropy(logits, torch.arange(8), torch.ones(8))
print(normfast.ops.backend.select(logits.device).isa, f"{loss:.4f}")
print(normfast.sample(logits, top_k=200, top_p=0.9, seeds=torch.arange(8)))
"""
    older = ["qemu-x86_64", "-cpu", cpu, "-E", f"OPENBLAS_CORETYPE={cpu}"]  # numpy's may misjudge
    assert python(code, *older).split() == [isa, *python(code).split()[1:]]


@pytest.mark.parametrize("lacking", [{"PATH": "", "CXX": ""}, {"CXX": "absent++ -O2"}])
def test_with_no_compiler_the_build_says_what_to_install(tmp_path, lacking):
    command = [sys.executable, "setup.py", "build_ext", f"-b{tmp_path}", f"-t{tmp_path}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | lacking, capture_output=True, text=True
    )
    assert done.returncode and "apt install g++" in done.stderr and "Traceback" not in done.stderr


def copy_source(folder):
    built = shutil.ignore_patterns(
        ".*", "build", "dist", "runs", "*.so", "*.egg-info", "__pycache__"
    )
    return shutil.copytree(ROOT, folder / "source", ignore=built, symlinks=True)


def as_wheel(source):
    subprocess.run(["make", "dist", f"PYTHON={sys.executable}"], cwd=source, check=True)
    (wheel,) = source.glob("dist/*manylinux*.whl")
    return wheel


def as_git_url(source):
    for command in ("init", "add .", "-c user.name=test -c user.email= commit -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def install(folder, packaged=Path, **environment):
    """`pip install` a clean copy of the source beside this torch, and return its python."""
    source = copy_source(folder)
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    # Python 3.11 seeds a setuptools that is too old for the borrowed torch.
    subprocess.run([folder / "env/bin/pip", "uninstall", "--yes", "setuptools"], check=True)
    (site,) = folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    command = [
        folder / "env/bin/pip",
        "install",
        "--force-reinstall",
        "--no-deps",
        packaged(source),
    ]
    subprocess.run(command, check=True, env=os.environ | environment)
    subprocess.run([folder / "env/bin/pip", "check"], check=True)
    shutil.rmtree(source / "normfast")
    assert not (site / "kernels").exists() and (site / "normfast/_kernels/sample.py").is_file()
    with_cuda = bool(shutil.which("nvcc")) and packaged is not as_wheel
    assert bool(list(site.glob("normfast/_cuda.*"))) == with_cuda
    return folder / "env/bin/python"


@pytest.mark.full
@linux
@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_install_trains_and_generates_on_the_native_kernels(tmp_path, packaged):
    executable = install(tmp_path, packaged)
    options = {"cwd": tmp_path, "env": os.environ | {"NORMFAST_BACKEND": "cpu"}}
    code = "import normfast.ops.triton; print(normfast.__file__)"
    assert Path(python(code, executable=executable, **options)).is_relative_to(tmp_path / "env")
    (tmp_path / "held.txt").write_text("Hi")
    for line in (
        "train --steps 1 --prompts-per-step 1 --eval-prompts held.txt --output-dir run",
        "generate Hello --model run/model --greedy --min-new-tokens 4 --max-new-tokens 4",
    ):
        assert subprocess.check_output(
            [executable.with_name("normfast"), *line.split()], **options
        ).strip()
    assert (tmp_path / "run/report.html").is_file()


def requirements():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def run_suites(executable, *folders, **environment):
    suites = [f"tests/{name}" for name in folders]
    command = [executable, "-m", "pytest", "-q", "-m", "not full", *suites]
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_WAIT_POLICY": "passive"}
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True)


MODEL_SUITES = ("hf", "generation", "decoding", "models", "train", "evaluation", "supervised")
MODEL_SUITES += ("rewards", "test_formats.py")


@pytest.mark.full
def test_the_newest_transformers(tmp_path):
    (wanted,) = (need for need in requirements() if need.startswith("transformers>="))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--target", tmp_path, wanted], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert python("import transformers as t; print(t.__file__)", env=environment).startswith(
        str(tmp_path)
    )
    run_suites(sys.executable, *MODEL_SUITES, PYTHONPATH=str(tmp_path))


@pytest.mark.full
@linux
def test_every_dependency_at_its_lower_bound(tmp_path):
    """What they need in turn is at its newest, as a user's pip would choose it."""
    oldest = [need.replace(">=", "==") for need in requirements()]
    assert all("==" in need for need in oldest)
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    for_tests = ["pytest", "hypothesis", "datasets", "trl", "tensorboard", "scikit-learn", "nltk"]
    subprocess.run([tmp_path / "bin/pip", "install", *oldest, *for_tests], check=True)
    others = ("cli", "data", "report", "metrics", "critics", "studies", "test_examples.py")
    run_suites(tmp_path / "bin/python", *others, *MODEL_SUITES, PYTHONPATH=str(ROOT))
    shutil.rmtree(tmp_path)  # torch's CUDA build takes gigabytes


@pytest.mark.full
def test_the_16_lane_kernels_on_a_cpu_without_avx512(tmp_path):
    from normfast.ops.cpu import BUILDS

    if list(BUILDS)[-1] != "avx2":
        pytest.skip("only an AVX2 CPU needs, and can run, the emulation")
    executable = install(tmp_path, CMAKE_ARGS="-DNORMFAST_EMULATE_AVX512=ON")
    arguments = ["-m", "pytest", "tests/ops", "-k", "avx512", "-m", "not full"]
    out = subprocess.check_output([executable, *arguments], cwd=tmp_path / "source", text=True)
    assert "passed" in out and "skipped" not in out
