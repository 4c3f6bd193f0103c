from ratatoskr.cli import JOBS
from tests.support import run


def test_the_agent_demo_leads_from_the_overview_to_the_cause_to_the_repair():
    done = run("demo", "--agent")
    overview, cause, repair = done.stdout.decode().split("\n$ ratatoskr ")[1:]
    assert (done.returncode, overview.count("thread "), "1 failed" in overview) == (0, 3, True)
    assert cause.index("error[history-altered]") < cause.index("error[http-error]")
    assert "try 1:    done" in repair


def test_help_is_grouped_by_job_and_cuts_no_summary_short():
    lines = run("--help", env={"COLUMNS": "80"}).stdout.decode().splitlines()
    assert [line for line in lines if line.removesuffix(":") in JOBS] == [f"{job}:" for job in JOBS]
    assert [line for line in lines[1:] if line.endswith("...")] == []
