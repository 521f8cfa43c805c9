"""Builds a root folder with an aarch64 Python and torch, and runs programs in it under QEMU.

It needs Debian's `qemu-user` and `g++-aarch64-linux-gnu`, and downloads about 500 MB.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

COMPILER = "aarch64-linux-gnu-g++"
PYTHON = "3.11"
_PROGRAMS = ("qemu-aarch64", COMPILER, "apt-get", "dpkg-deb")
_PACKAGES = (f"python{PYTHON}", "libstdc++6", "libgomp1")
_WHEELS = ("sympy", "filelock", "typing-extensions", "networkx", "jinja2", "fsspec", "setuptools")
_OF_CUDA = re.compile(r" U (\w*(?:cu|nccl|nv)\w*)(?:@(?!GLIBC|CXX)(\S+))?$", re.MULTILINE)
_FEATURES = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"

# QEMU's name for each CPU, its features beyond the common ones, and its part number.
CPUS = {
    "neon": ("neoverse-n1", "", 0xD0C),
    "sve256": ("max,sve256=on,sve-default-vector-length=32,sme=off,pauth=off", "sve", 0xD40),
}


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Emulator:
    def __init__(self, folder: Path, torch: str) -> None:
        self.folder, self.root = folder, folder / "root"
        self._site = folder / "site"
        if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
            sys.exit(f"{missing[0]} was not found: apt-get install qemu-user g++-aarch64-linux-gnu")
        steps = {"python": self._python, torch: lambda: self._torch(torch), "stubs": self._stubs}
        for name, step in steps.items():
            if not (done := folder / f"has-{name}").exists():
                print(f"setting up {name} in {folder}", flush=True)
                folder.mkdir(parents=True, exist_ok=True)
                step()
                done.touch()

    def _python(self) -> None:
        """With a state of apt's own, so that the machine's packages are left alone."""
        state = self.folder / "apt"
        for part in ("lists/partial", "archives/partial"):
            (state / part).mkdir(parents=True, exist_ok=True)
        (state / "status").touch()
        options = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
        _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in (state / "archives").glob("*.deb"):
            _run("dpkg-deb", "-x", package, self.root)

    def _torch(self, torch: str) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", self._site]
        pip += ["--python-version", PYTHON, "--only-binary", ":all:"]
        pip += [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "2014")]
        _run(*pip, "--no-deps", torch)
        _run(*pip, *_WHEELS, "numpy", "pytest")

    def _stubs(self) -> None:
        """The wheel links to CUDA's libraries. In their stand-ins, every function returns 0."""
        libraries = list((self._site / "torch").rglob("*.so*"))
        present = {path.name for path in [*libraries, *self.root.rglob("*.so*")]}
        needed, undefined = set(), {}
        for library in libraries:
            dynamic = _run("aarch64-linux-gnu-readelf", "-d", library)
            needed.update(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic))
            symbols = _run("aarch64-linux-gnu-nm", "-D", "--undefined-only", library)
            undefined.update(_OF_CUDA.findall(symbols))
        defined = _run("aarch64-linux-gnu-nm", "-D", "--defined-only", *libraries).split()
        names = sorted(undefined.keys() - {name.partition("@")[0] for name in defined})
        source, versions = self.folder / "stubs.c", self.folder / "stubs.map"
        source.write_text("".join(f"long {name}() {{ return 0; }}\n" for name in names))
        members = {
            v: "".join(f"{n}; " for n in names if undefined[n] == v) for v in undefined.values()
        }
        versions.write_text("".join(f"{v} {{ {m}}};\n" for v, m in members.items() if v and m))
        target = self.root / "usr/lib/aarch64-linux-gnu"
        flags = ("-x", "c", "-w", "-shared", "-fPIC", f"-Wl,--version-script={versions}")
        _run(COMPILER, *flags, source, "-o", target / "libstubs.so")
        for name in needed - present:
            (target / name).symlink_to("libstubs.so")

    def _describe(self, cpu: str) -> None:
        """Torch's cpuinfo reads these files, which QEMU would take from the real machine."""
        _, features, part = CPUS[cpu]
        fields = {
            "Features": f"{_FEATURES} {features}",
            "CPU implementer": "0x41",
            "CPU architecture": "8",
            "CPU variant": "0x1",
            "CPU part": hex(part),
            "CPU revision": "1",
        }
        cores = range(os.cpu_count() or 1)
        lines = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
        files = {"proc/cpuinfo": "".join(f"processor\t: {core}\n{lines}\n" for core in cores)}
        for core in cores:
            register = f"sys/devices/system/cpu/cpu{core}/regs/identification/midr_el1"
            files[register] = f"{0x411F0001 | part << 4:#018x}\n"
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def run(self, cpu: str, arguments: Sequence[str]) -> int:
        """Run Python. The C++ compiler that it starts is the cross compiler, at full speed."""
        self._describe(cpu)
        variables = os.environ | {
            "CXX": COMPILER,
            "PYTHONPATH": os.pathsep.join([os.getcwd(), str(self._site)]),
            "PYTHONHOME": str(self.root / "usr"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
        }
        python = self.root / f"usr/bin/python{PYTHON}"
        command = ["qemu-aarch64", "-cpu", CPUS[cpu][0], "-L", self.root, python, *arguments]
        return subprocess.run(command, env=variables, check=False).returncode
