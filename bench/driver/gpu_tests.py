"""Runs bench/compare --memory cuda on the simulated CUDA driver of $IBX_BUILD, whose times mean nothing."""

import os
import subprocess
import unittest
from pathlib import Path

from .contenders import ROOT

BUILD = Path(os.environ.get("IBX_BUILD", ROOT / "build/release"))


def compare(*arguments: str, **settings: str) -> subprocess.CompletedProcess[str]:
    command = [str(ROOT / "bench/compare"), "--memory=cuda", f"--build={BUILD}", "--rounds=1", "--seconds=0.0001",
               "--timeout=120", *arguments]
    environment = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "cuda")} | settings
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


class OnSimulatedGpus(unittest.TestCase):
    def expect_refusal(self, result: subprocess.CompletedProcess[str], words: str) -> None:
        self.assertNotEqual(result.returncode, 0, result.stdout)
        self.assertIn(words, result.stderr)

    def test_ibx_and_the_bare_copy_move_checked_data_and_are_judged(self) -> None:
        result = compare("--only=ibx,copy", ".*/(8|4096|8192)", "bandwidth/67108864")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("between two of Simulated GPU", result.stdout)
        self.assertRegex(result.stdout, r"latency/8 +\| us +\| [\d.]+ ±\d+% +\| [\d.]+ ±")
        self.assertRegex(result.stdout, r"bandwidth/67108864 over copy \| [\d.]+ +\| >= 0.9 ")

    def test_one_gpu_serves_both_processes(self) -> None:
        result = compare("--only=ibx,copy", "latency/8192", IBX_SIM_CUDA_DEVICES="1")
        self.assertIn("within one Simulated GPU", result.stdout, result.stderr)

    def test_messages_that_ibx_has_staged_give_no_figure(self) -> None:
        self.expect_refusal(compare("--only=ibx", "latency/8192", IBX_SIM_CUDA_PEER_ACCESS="0"), "gpu_ipc_bytes=0")

    def test_no_gpu(self) -> None:
        self.expect_refusal(compare("--only=ibx", IBX_SIM_CUDA_DEVICES="0"), "no CUDA-capable device")

    def test_ucx_without_its_cuda_module(self) -> None:
        if not (BUILD / "bin/ibx_bench_ucx").exists():
            self.skipTest("the build has no UCX")
        self.expect_refusal(compare("--only=ucx", "latency/8", UCX_MODULES="^cuda"), "UCX lacks its cuda_copy")
