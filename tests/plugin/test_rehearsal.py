"""`--fabric-rehearse`, on real gloo ranks."""

import json
import shlex
import shutil
import sys

import pytest

from pytest_fabric.cli import main
from pytest_fabric.run.stored import judge_folder
from tests.support.faults import planted
from tests.support.running import Project, junit_cases

NODES = ["pretend1", "pretend2", "pretend3"]
JOB = """
    import itertools, os, sys, time
    assert os.environ["MASTER_ADDR"] == "127.0.0.1" and os.environ["LOCAL_RANK"] == "0"
    if sys.argv[1:] == [os.environ["RANK"]]:
        sys.exit("no such data set")
    for step in itertools.count(1):
        print(f"step {step} took 20")
        time.sleep(0.02)
"""
STEPS = r"pattern: 'step (?P<step>\d+) took (?P<ms>\d+)'"
PYTHON = shlex.quote(sys.executable)
CONTRACT = f"""
    device: cpu
    nodes: 64
    ranks_per_node: 8
    env: {{NCCL_NET: IB, GLOO_SOCKET_IFNAME: ib0, NCCL_IB_HCA: mlx5, CUDA_VISIBLE_DEVICES: "0,1"}}
    topology:
      gpus: {{count: 8}}
      identical_nodes: true
    bandwidth:
      peers: {{between: peers, size: 16 GiB, floor: 100 TB/s, spread: 0.01%}}
      switch: {{between: peers, at_once: true, size: 16 GiB, floor: 1 B/s}}
      host: {{between: host, at_once: true, size: 16 GiB, floor: 100 TB/s, required: false}}
      rails: {{between: nodes, size: 16 GiB, floor: 800000 Gb/s, min_samples: 100000}}
      cut: {{between: halves, size: 16 GiB, floor: 100 TB/s}}
    collectives:
      soaked: {{op: all_reduce, size: 16 GiB, floor: {{busbw: 100 TB/s}}, soak: 3 h, window: 10 min, clause: A.1}}
      local: {{op: all_gather, size: 16 GiB, scope: node, floor: {{busbw: 100 TB/s}}, spread: 0.01%}}
      rail: {{op: all_to_all, size: 16 GiB, scope: rail, floor: {{algbw: 100 TB/s}}}}
      curve: {{op: reduce, size: 8 B, scope: scaling, ceiling: {{p99.9: 1 ns}}, min_duration: 1 h, timeout: 2 h}}
      stock: {{op: broadcast, size: 16 GiB, floor: {{busbw: 100 TB/s}}, tool: "not_installed -b {{size}}"}}
      busy: {{op: sendrecv, size: 1 KiB, ceiling: {{p95: 1 ns}}, under: [nodes, gpus], slowdown: 1%}}
    step_time:
      large:
        workload: ddp-v1
        model: {{layers: 96, hidden: 12288, heads: 96}}
        warmup: 1000
        budget: {{p95: 1 ns}}
        scaling: 99%
      ours: {{command: "{PYTHON} job.py", {STEPS}, warmup: 100000, steps: 100000, budget: {{p95: 1 ns}}}}
    contention:
      nodes: {{pattern: all_to_all, size: 16 GiB, duty: 1%, spare_nodes: 16}}
      gpus: {{pattern: incast, spare_gpus: 2}}
"""
SMALL = """
    device: cpu
    collectives:
      wished: {op: broadcast, size: 1 KiB, ceiling: {mean: 60 s}, min_samples: 5, timeout: 5 s, required: false}
      other: {op: all_gather, size: 1 KiB, ceiling: {mean: 60 s}, min_samples: 5}
"""


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    """Inside a Slurm allocation, of a project whose ini file describes the real cluster."""
    project = Project(tmp_path_factory.mktemp("rehearsed"))
    project.write("job.py", JOB)
    project.write("pytest.ini", "[pytest]\nfabric_interface = ib0\nfabric_switches = absent.conf\n")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[01-64]"}
    return project.fabric("--fabric-rehearse=3", "--junitxml=own.xml", thresholds=CONTRACT, env=slurm)


def test_every_entry_of_a_large_clusters_file_gives_a_figure(rehearsed):
    assert (rehearsed.verdict, rehearsed.status) == ("smoke", 0), rehearsed.output
    assert "This was a rehearsal on 3 pretend nodes" in rehearsed.last_line
    measured = [check for check in rehearsed.summary["checks"] if check["family"] != "topology"]
    assert len({check["name"] for check in measured}) == 13
    assert [check["id"] for check in measured if not isinstance(check["value"], float)] == []
    assert rehearsed.checks["soaked-all_reduce-16GiB-busbw-quiet"]["limit"] == 100e12
    assert "soak: 3 h" in (rehearsed.folder / "thresholds.yaml").read_text()


def test_no_limit_reads_as_met_or_missed_and_no_node_is_blamed(rehearsed):
    passed = {label for label, outcome in rehearsed.outcomes.items() if outcome != "not_judged"}
    assert passed == {"connectivity", *(f"nodes-{node}" for node in NODES)}
    for file in (rehearsed.folder / "junit.xml", rehearsed.folder.parent / "own.xml"):
        kinds = {label: kind for label, (kind, _, _) in junit_cases(file).items()}
        assert kinds == {label: "passed" if label in passed else "skipped" for label in rehearsed.outcomes}
    assert sum(line.startswith("pass ") for line in rehearsed.output.splitlines()) == len(passed)
    assert f"4 met, {len(rehearsed.outcomes) - 7} not judged of" in rehearsed.last_line
    page = (rehearsed.folder / "report.html").read_text()
    assert "A rehearsal" in page
    assert "not judged" in page
    assert [word for word in ("mark pass", "cell shade", "undecided<", "missed<") if word in page] == []
    assert (rehearsed.summary["findings"], (rehearsed.folder / "bad_nodes.txt").read_text()) == ([], "")


def test_the_run_says_what_it_changed(rehearsed):
    changes = rehearsed.summary["rehearsal"]["changes"]
    assert changes["env"] == [
        "NCCL_NET=Socket in place of IB",
        "GLOO_SOCKET_IFNAME=lo in place of ib0",
        "CUDA_VISIBLE_DEVICES left out",
    ]
    assert changes["collectives.soaked"][:2] == ["sizes cut to 1 MiB", "the soak cut to 3 s"]
    assert "  collectives.soaked: sizes cut to 1 MiB; the soak cut to 3 s" in rehearsed.output
    assert "in place of copies between peers" in rehearsed.checks["switch-quiet-pretend2"]["message"]
    assert "was not run" in rehearsed.checks["stock-broadcast-16GiB-busbw-quiet"]["message"]


def test_each_node_has_one_rank_and_a_host_id_and_traffic_stays_on_loopback(rehearsed):
    [run] = rehearsed.records("run")
    assert (run["rehearsal"], run["nodes"], run["env"]["NCCL_NET"]) == (True, NODES, "Socket")
    for record in rehearsed.records("inventory"):
        wanted = run["env"] | {"NCCL_HOSTID": record["node"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0"}
        assert wanted.items() <= record["inventory"]["variables"].items()
    assert {record["address"] for record in rehearsed.records("reached")} == {"127.0.0.1"}
    assert {len(record["ranks"]) for record in rehearsed.records("workers")} == {1}


def test_a_scan_measures_each_pair_once_whatever_its_floor(rehearsed):
    scan = [each for each in rehearsed.records("measurement") if each["measurement"].get("between") == "nodes"]
    assert [each["purpose"] for each in scan] == ["first"] * 3


@pytest.mark.parametrize("thresholds", [[], ["--fabric-thresholds={}/limits1.yaml"]], ids=["own", "original"])
def test_a_replay_agrees(rehearsed, in_process, thresholds):
    options = [option.format(rehearsed.folder.parent) for option in thresholds]
    replay = in_process("--fabric", f"--fabric-evidence={rehearsed.folder}", *options)
    assert (replay.verdict, replay.status, replay.checks) == ("smoke", 0, rehearsed.checks)
    assert "This was a rehearsal" in replay.last_line


def test_no_command_takes_a_rehearsal_for_a_real_run(rehearsed, project, capsys):
    folder, agreed = str(rehearsed.folder), f"--thresholds={rehearsed.folder.parent / 'limits1.yaml'}"
    assert main(["gate", folder, agreed]) == 1
    assert "rehearsal" in capsys.readouterr().out
    for command in (["init", folder, f"--out={project.path / 'new.yaml'}"], ["diff", folder, folder + "/"]):
        assert main(command) == 2
        assert "is a rehearsal" in capsys.readouterr().err
    job = project.write("job.yaml", "check: large\nwork: 1M tokens\nruns: {run1: {node_hour: $2}}")
    assert main(["compare", folder, f"--job={job}"]) == 1
    assert "it is a rehearsal" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_editing_the_first_line_does_not_make_a_real_run(project, tmp_path):
    """Nothing in this file is cut, so the samples would meet it."""
    project.write("pytest.ini", "[pytest]\nfabric_rehearse = 2\n")
    run = project.fabric(thresholds=SMALL)
    assert run.verdict == "smoke", run.output
    edited = shutil.copytree(run.folder, tmp_path / "edited")
    first, rest = (edited / "evidence.jsonl").read_text().split("\n", 1)
    (edited / "evidence.jsonl").write_text(f"{json.dumps(json.loads(first) | {'rehearsal': False, 'env': {}})}\n{rest}")
    judgement = judge_folder(edited).judgement
    assert judgement.verdict == "inconclusive"
    [unmet] = [result for result in judgement.results if not result.met]
    assert "pretend2 is the same machine as pretend1" in unmet.message


@pytest.mark.slow
def test_host_ids_do_not_let_one_machine_pass_as_two_in_a_normal_run(project):
    launcher = "--fabric-exec=env NCCL_HOSTID={host}"
    run = project.fabric("--fabric-hosts=pretend1,pretend2", launcher, "-k", "test_node_works", thresholds=SMALL)
    assert {each["inventory"]["variables"]["NCCL_HOSTID"] for each in run.records("inventory")} == {*NODES[:2]}
    assert [fault["node"] for fault in run.records("node_fault") if fault["kind"] == "duplicate"] == ["pretend2"]
    assert run.status == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("os.kill(os.getpid(), 9)", "inconclusive", "SIGKILL"),
        ("time.sleep(600)", "inconclusive", "not measured"),
        ("tensor.add_(1)", "reject", "wrong data"),
    ],
    ids=["crash", "hang", "wrong data"],
)
def test_a_fault_fails_the_run_even_in_an_entry_that_is_not_required(project, fault, verdict, words):
    code = f"""
        real = dist.broadcast
        def broadcast(tensor, *arguments, **options):
            real(tensor, *arguments, **options)
            if dist.get_rank() == 1:
                {fault}
        dist.broadcast = broadcast
    """
    run = project.fabric("--fabric-rehearse=2", thresholds=SMALL, env=planted(project, code))
    assert (run.verdict, run.status) == (verdict, 1), run.output
    assert words in run.checks["wished-broadcast-1KiB-mean-quiet"]["message"]
    assert run.outcomes["other-all_gather-1KiB-mean-quiet"] == "not_judged"
    assert (run.folder / "bad_nodes.txt").read_text() == ""
    assert "This was a rehearsal" in run.last_line


@pytest.mark.slow
def test_a_torch_that_does_not_work_on_one_pretend_node_fails_the_run_and_blames_none(project):
    code = "if os.environ['NCCL_HOSTID'] == 'pretend2': torch.ones = None"
    run = project.fabric("--fabric-rehearse=2", thresholds=SMALL, env=planted(project, code))
    assert run.status == 1
    assert run.verdict in ("reject", "inconclusive")
    assert run.outcomes["nodes-pretend1"] == "pass" != run.outcomes["nodes-pretend2"]
    assert (run.folder / "bad_nodes.txt").read_text() == ""


@pytest.mark.slow
def test_a_job_or_an_own_test_that_breaks_fails_the_run_and_an_assertion_does_not(project):
    project.write("job.py", JOB)
    own = """
        import pytest
        def test_fast(fabric):
            assert fabric.bandwidth(between="peers", size="16 GiB").value > 1e15
        @pytest.mark.fabric(required=False)
        def test_typo(fabric):
            fabric.bandwith()
    """
    project.write("checks.py", own)
    job = f'{{command: "{PYTHON} job.py 1", {STEPS}, budget: {{p50: 1 s}}, required: false}}'
    run = project.fabric(
        "--fabric-rehearse=2", "suites", "checks.py", thresholds=f"{SMALL}    step_time: {{ours: {job}}}"
    )
    assert (run.verdict, run.status) == ("inconclusive", 1), run.output
    outcomes = {check["name"]: check["outcome"] for check in run.summary["checks"]}
    assert [outcomes[name] for name in ("ours", "test_fast", "test_typo")] == ["error", "not_judged", "error"]
    assert "no such data set" in run.checks["ours-p50-quiet"]["message"]
    assert "FAILED checks.py::test_fast" not in run.output


def test_without_a_file_it_takes_the_profile_that_the_hardware_gives(project):
    run = project.fabric("--fabric-rehearse=2", "--fabric-rehearse=2", "--collect-only")
    assert run.status == 0, run.output
    assert "(chosen " in run.output
    assert "rehearsal on pretend[1-2]" in run.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *((f"--fabric-rehearse={text}", "from 2 to 8") for text in ("0", "1", "9", "-3", "2.5", "two", "9" * 5000)),
        ("--fabric-rehearse=", "is empty"),
        ("--fabric-rehearse=2 --fabric-rehearse=3", "more than once, as 2 and 3"),
        *(
            (f"--fabric-rehearse=2 --fabric-{name}=x", f"cannot go with --fabric-{name}")
            for name in ("hosts", "exec", "evidence", "switches", "interface", "srun-args")
        ),
        ("-o fabric_rehearse=2 --fabric-hosts=x", "cannot go with --fabric-hosts"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_options_are_usage_errors(in_process, options, words):
    run = in_process("--fabric", "--fabric-thresholds=cpu-smoke", *options.split())
    assert (run.status, words in run.output) == (4, True), run.output
