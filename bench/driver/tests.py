"""The arithmetic behind the reports, on made-up samples, and the options that they share."""

import argparse
import unittest
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import contenders, sampling, targets
from .growth import Cost, Row, events_in
from .results import Ratio, Results


def turn(unit: str, distance: float = 1, **values: float) -> dict[str, Any]:
    return {name: {"value": value, "unit": unit, "distances": [distance] * 2} for name, value in values.items()}


def results(turns: dict[str, list[dict[str, Any]]]) -> Results:
    libraries = {"ibx": "ibx", "ucx": "ucx", "tuned": "ucx", "shm": "shm"}
    about = {name: {"library": library} for name, library in libraries.items()}
    return Results({"link": "shm", "contenders": about, "turns": turns})


class Ratios(unittest.TestCase):
    def test_are_taken_within_a_turn(self) -> None:
        drifting = [turn("us", ibx=1, ucx=2), turn("us", ibx=4, ucx=2), turn("us", ibx=5, ucx=10)]
        self.assertEqual(results({"latency/8": drifting}).against("latency/8"), Ratio(0.5, "ucx"))

    def test_face_the_best_peer_in_either_direction(self) -> None:
        found = results({"latency/8": [turn("us", ibx=2, ucx=4, tuned=1, shm=8)],
                         "bandwidth/8": [turn("GB/s", ibx=2, ucx=4, tuned=1, shm=8)]})
        self.assertEqual(found.against("latency/8"), Ratio(2, "tuned"))
        self.assertEqual(found.against("bandwidth/8"), Ratio(0.25, "shm"))
        self.assertEqual(found.against("bandwidth/8", ("ucx",)), Ratio(0.5, "ucx"))

    def test_are_split_by_the_distance_between_the_cpus(self) -> None:
        found = results({"latency/8": [turn("us", 1, ibx=1, ucx=2), turn("us", 3, ibx=6, ucx=3)]})
        split = {place: part.against("latency/8") for place, part in found.by_placement().items()}
        self.assertEqual(split, {"near": Ratio(0.5, "ucx"), "far": Ratio(2, "ucx")})


class Verdicts(unittest.TestCase):
    def test_follow_the_bounds(self) -> None:
        found = results({"latency/8": [turn("us", ibx=0.95, ucx=1)], "rate/8": [turn("M/s", ibx=13, ucx=10)]})
        self.assertEqual([each.met for each in targets.timing_verdicts(found)], [False, True, True])

    def test_name_the_worst_size(self) -> None:
        found = results({f"bandwidth/{size}": [turn("GB/s", ibx=size, shm=4)] for size in (2, 4, 8)})
        (verdict,) = targets.timing_verdicts(found)
        self.assertIn("bandwidth/2; 1 of 3 cases miss", verdict.target)
        self.assertEqual((verdict.measured, verdict.met), (2, False))

    def test_under_mpi_take_the_geometric_mean(self) -> None:
        found = results({"latency/8": [turn("us", ibx=2, ucx=1, shm=4)], "halo/256": [turn("us", ibx=1, ucx=9, shm=8)]})
        self.assertEqual([(each.measured, each.met) for each in targets.mpi_verdicts(found)], [(2, False), (0.5, True)])

    def test_on_gpus_allow_no_size_behind_ucx_and_a_tenth_behind_the_bare_copy(self) -> None:
        def judged(latency: float, bandwidth: float) -> list[tuple[float, bool]]:
            about = {"ibx": {"library": "ibx"}, "ucx": {"library": "ucx"}, "copy": {"library": "raw"}}
            turns = {"latency/8": [turn("us", ibx=latency, ucx=10, copy=1)],
                     "bandwidth/67108864": [turn("GB/s", ibx=bandwidth, ucx=80, copy=100)]}
            found = Results({"link": contenders.CUDA, "contenders": about, "turns": turns})
            return [(each.measured, each.met) for each in targets.timing_verdicts(found)]

        self.assertEqual(judged(10, 90), [(1, True), (0.9, True)])
        self.assertEqual(judged(10.2, 89), [(1.02, False), (0.89, False)])
        self.assertEqual(judged(5, 64), [(1.25, False), (0.64, False)])

    def test_need_the_peer_they_speak_of(self) -> None:
        self.assertEqual(list(targets.timing_verdicts(results({"latency/8": [turn("us", ibx=1)]}))), [])


class Growth(unittest.TestCase):
    def test_is_judged_by_each_count_and_not_by_time(self) -> None:
        def over_limit(large: Cost) -> bool:
            return Row("", "shm", 10, Cost(1, 1000, 100), large).over_limit()

        self.assertFalse(over_limit(Cost(99, 20000, 2000)))
        self.assertTrue(over_limit(Cost(10, 20001, 1000)))
        self.assertTrue(over_limit(Cost(10, 10000, 2001)))

    def test_ignores_stray_system_calls(self) -> None:
        self.assertFalse(Row("", "shm", 10, Cost(1, 1000, 1), Cost(10, 10000, 50)).over_limit())

    def test_keeps_the_least_of_each_measure(self) -> None:
        row = Row("", "shm", 10)
        for cost in (Cost(instructions=5, system_calls=0), Cost(seconds=2), Cost(instructions=4, system_calls=1)):
            row.keep_least(cost, cost)
        self.assertEqual(row.small, Cost(2, 4, 0))

    def test_reads_totals_that_end_early(self) -> None:
        self.assertEqual(events_in("events: Ir sysCount\ntotals: 7\n"), {"Ir": 7, "sysCount": 0})


class LinkProof(unittest.TestCase):
    def test_wants_frames_on_the_chosen_link_alone(self) -> None:
        ibx = contenders.ibx("verbs", Path())
        ibx.check_link("ibx: verbs_frames=12 shm_frames=0")
        for log in ("", "ibx: verbs_frames=0 shm_frames=12", "ibx: verbs_frames=12 shm_frames=1"):
            with self.assertRaises(contenders.BenchError):
                ibx.check_link(log)

    def test_tells_datagrams_from_connections(self) -> None:
        datagrams = contenders.on_datagrams(Path())[0]
        datagrams.check_link("ibx: verbs_frames=12 datagram_frames=12")
        with self.assertRaises(contenders.BenchError):
            datagrams.check_link("ibx: verbs_frames=13 datagram_frames=12")


class Options(unittest.TestCase):
    @staticmethod
    def parse(*arguments: str) -> argparse.Namespace:
        parser = argparse.ArgumentParser(exit_on_error=False)
        contenders.add_choice_options(parser)
        sampling.add_options(parser)
        return parser.parse_args(arguments)

    def added(self, *descriptions: str, launcher: tuple[str, ...] = ()) -> list[str]:
        known = [replace(contenders.ibx("shm", Path()), launcher=launcher)]
        options = self.parse("--only=", *(f"--add={each}" for each in descriptions))
        return [each.name for each in contenders.select(known, "a test", options)]

    def test_give_each_added_contender_a_name_of_its_own(self) -> None:
        self.assertEqual(self.added("ibx A=1", "ibx B=1", "tcp"), ["ibx 1", "ibx B=1", "tcp"])
        with self.assertRaisesRegex(contenders.BenchError, "already"):
            self.added("tcp", "tcp")

    def test_refuse_a_malformed_contender(self) -> None:
        for description in ("", "ibx 'A=1", "ibx =1", "ibx A"):
            with self.subTest(description), self.assertRaisesRegex(contenders.BenchError, "--add takes"):
                self.added(description)

    def test_set_no_bare_provider_against_an_mpi(self) -> None:
        self.assertEqual(self.added("ibx A=1", launcher=("mpirun",)), ["ibx 1"])
        with self.assertRaisesRegex(contenders.BenchError, "under an MPI"):
            self.added("tcp", launcher=("mpirun",))

    def test_refuse_before_the_run_what_would_fail_in_it(self) -> None:
        self.assertEqual(self.parse("--seconds=0.5").seconds, 0.5)
        for argument in ("--seconds=nan", "--seconds=inf", "--seconds=-1", f"--timeout={10**20}",
                         f"--output={__file__}", f"--output={__file__}/report"):
            with self.subTest(argument), self.assertRaises(argparse.ArgumentError):
                self.parse(argument)
