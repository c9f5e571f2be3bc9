# SPDX-License-Identifier: MPL-2.0
"""Workflow tools, unmodified: `pytest -m tools`. Some listen on every interface, so each has only loopback."""

import os
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.tools


@pytest.fixture
def alone(sh):
    """Run a script in a network namespace of its own, with some files beside it."""

    def run(script, **files):
        for name, text in {"script": script, **files}.items():
            Path(name).write_text(textwrap.dedent(text))
        namespace = "unshare --map-root-user --net --uts --pid --kill-child --mount-proc"
        return sh(f"{namespace} bash -ec 'ip link set lo up; hostname localhost; bash -e script; exit'")

    return run


def test_parsl(alone):
    program = """
        import parsl
        from parsl.executors import FluxExecutor

        @parsl.python_app
        def words(text):
            import os
            return len(text.split()) if os.environ["FLUX_JOB_ID"] else None

        @parsl.python_app
        def share(total, parts):
            return total / parts

        with parsl.load(parsl.Config(executors=[FluxExecutor()], usage_tracking=0)):
            count = words("one two three")
            print(share(count, 2).result(), type(share(count, 0).exception()).__name__)
    """
    assert alone("python program", program=program) == "1.5 ZeroDivisionError"


def test_psij(alone):
    program = """
        from pathlib import Path
        from flux.job import JobID
        from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1

        executor = JobExecutor.get_instance("flux")

        def submit(*command, **options):
            job = Job(JobSpec(executable=command[0], arguments=list(command[1:]), **options))
            executor.submit(job)
            return job

        wide = submit("printenv", "FLUX_JOB_NNODES", resources=ResourceSpecV1(node_count=2), stdout_path=Path("o"))
        print(wide.wait().state, *Path("o").read_text().split(), submit("false").wait().exit_code)
        sleepers = [submit("sleep", "600") for _ in range(2)]
        for job in sleepers:
            job.wait(target_states=[JobState.ACTIVE])
        print({JobID(job.native_id) for job in sleepers} <= set(executor.list()))
        twin = Job()
        executor.attach(twin, str(sleepers[0].native_id))
        for job in sleepers:
            job.cancel()
        print(*(job.wait().state for job in [*sleepers, twin]))
    """
    assert (
        alone("flux start -s2 python program", program=program) == "COMPLETED 2 2 1\nTrue\nCANCELED CANCELED CANCELED"
    )


def test_executorlib(alone):
    program = """
        import subprocess
        from executorlib import FluxJobExecutor

        def level(offset):
            return int(subprocess.check_output(["flux", "getattr", "instance-level"])) + offset

        for options in [{}, {"block_allocation": True}, {"flux_executor_nesting": True}]:
            with FluxJobExecutor(max_workers=1, **options) as pool:
                print(pool.submit(level, 10).result())
    """
    assert alone("flux start python program", program=program) == "10\n10\n11"


def test_executorlib_with_pmix(alone):
    program = """
        from executorlib import FluxJobExecutor

        def place():
            from mpi4py import MPI
            return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

        with FluxJobExecutor(max_cores=2, pmi_mode="pmix") as pool:
            print(pool.submit(place, resource_dict={"cores": 2}).result())
    """
    script = f"""
        export MPI4PY_LIBMPI='{os.environ["CASE_OPENMPI5"]}/lib/libmpi.so.40'
        export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm,tcp OMPI_MCA_btl_tcp_if_include=lo
        flux start -s2 python program
    """
    assert alone(script, program=program) == "[(0, 2), (1, 2)]"


def test_snakemake(alone):
    rules = """
        rule count:
            input: "greeting"
            output: "letters"
            shell: "wc -c <{input} >{output}"
        rule greet:
            output: "greeting"
            shell: "printf hello >{output}"
    """
    script = """
        flux start bash -ec 'snakemake --executor flux -j1 --scheduler greedy --seconds-between-status-checks 1 >&2
            flux queue drain; cat letters; flux jobs -ano {result}'
    """
    assert alone(script, Snakefile=rules) == "5\nCOMPLETED\nCOMPLETED"


def test_maestro(alone):
    study = """
        description: {name: pair, description: Two steps}
        batch: {type: flux, host: localhost, bank: none, queue: none}
        study:
          - name: plain
            description: A job of this instance
            run: {cmd: flux getattr instance-level >$(SPECROOT)/plain, nodes: 1, procs: 1, nested: false, walltime: 0}
          - name: nested
            description: An instance, which launches tasks
            run:
              cmd: $(LAUNCHER) flux getattr instance-level >$(SPECROOT)/nested
              depends: [plain]
              nodes: 2
              procs: 2
              cores per task: 1
              nested: true
              walltime: "00:10:00"
    """
    script = "flux start -s2 maestro run -y -fg -s1 study >&2; cat plain nested"
    assert alone(script, study=study) == "0\n1\n1"


def test_pysqa(alone):
    program = """
        import subprocess
        from pysqa import QueueAdapter

        queue = QueueAdapter(queue_type="flux")
        first = queue.submit_job(job_name="first", cores=1, command="echo $CORES >cores", run_time_max=600)
        subprocess.run(["flux", "queue", "drain"], check=True)
        subprocess.run(["flux", "queue", "stop", "--quiet"], check=True)
        second = queue.submit_job(job_name="second", cores=1, command="true", dependency_list=[first])
        print(*queue.get_status_of_jobs([first, second]), open("cores").read().strip())
        queue.delete_job(second)
        subprocess.run(["flux", "queue", "drain"], check=True)
        print(queue.get_status_of_job(second))
    """
    assert alone("flux start python program", program=program) == "finished pending 1\nerror"


def test_radical(alone):
    program = """
        import os, queue
        from radical.utils.flux import FluxHelper, FluxService, spec_from_dict

        service = FluxService()
        assert service.start(timeout=200)
        helper, events = FluxHelper(service.r_uri), queue.Queue()
        helper.register_cb(lambda task, event: events.put((task, event)))
        helper.start()
        common = {"executable": "/bin/sh", "sandbox": os.getcwd(), "environment": {"NUMBER": 7}}
        scripts = {"quick": "echo $NUMBER", "slow": "exec /bin/sleep 600"}
        tasks = [{**common, "uid": uid, "arguments": ["-c", scripts[uid]], "stdout": uid} for uid in scripts]
        helper.submit([spec_from_dict(task) for task in tasks])
        helper.wait("quick")
        helper.cancel("slow")
        helper.wait("slow")
        ends = {}
        while len(ends) < 2:
            task, event = events.get()
            if event.name in ("finish", "exception"):
                ends.setdefault(task, event.context.get("note", event.context.get("status")))
        print(sorted(ends.items()), open("quick").read().strip(), flush=True)
        os._exit(0)
    """
    assert alone("python program", program=program) == "[('quick', 0), ('slow', 'user cancel')] 7"
