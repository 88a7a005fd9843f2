"""`shoestring plan`, and the example that saves a profile for it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ARRAYS = {
    "ftime": [4, 4.5],
    "btime": [8, 8, 1],
    "x": [3000] * 3,
    "xbar": [3000, 9000, 9000],
    "ftmp": [3000] * 2,
    "btmp": [3000] * 3,
}
CSV = """ftime,btime,x,xbar,ftmp,btmp
4,8,3000,3000,3000,3000
4.5,8,3000,9000,3000,3000
,1,3000,9000,,3000
"""


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ARRAYS).encode(),
        json.dumps(ARRAYS).encode("utf-16"),
        CSV.encode(),
        CSV.replace(",", ";").replace("\n", "\r\n").upper().encode("utf-8-sig"),
        ("My model\n\n" + CSV.replace("9000", "9 kB").replace(",", ", ") + ",,,\n").encode(),
    ],
)
def test_a_profile_is_planned(run, content):
    Path("profile").write_bytes(content)
    assert run("plan profile --budget 22 kB -o plan.svg").splitlines() == [
        "schedule: CF_0 Fe_1 L B_1 Fe_0 B_0",
        "peak: 21,000 of 22,000 bytes",
        "time: 29.5, with 15.7% overhead",
        "planner: exact, on 2 stages",
        "budgets: 21,000 bytes at least, and 27 kB with no recomputation",
    ]
    assert "time of a step" in Path("plan.svg").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("9000", "90000"), "the least that works is 102000"),
        (CSV.replace("4.5", "soon"), "line 3, ftime: 'soon' is not a time"),
        (CSV.replace("4.5", '"4,500"'), "two ways"),
        (CSV.replace("9000", "9.000"), "'9.000' could be read in two ways"),
        (CSV.replace("9000", "1.009.000 B"), "two ways"),
        (CSV.replace("4.5", "4,5"), "line 3 has more cells"),
        (CSV.replace("4.5", "-1"), "ftime[1] is -1"),
        (CSV.replace("\n,1", "\n2,1"), "the last row is the loss"),
        (CSV.replace("xbar", "kept"), "found no header"),
        ("", "found no header"),
        ("{", "not valid JSON"),
        ('{"ftime": []}', "with the lists"),
        (json.dumps({**ARRAYS, "x": [1]}), "x has 1 values"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(run, text, cause):
    Path("profile").write_text(text)
    assert cause in run("plan profile --budget 22kB", fails=True)


def test_the_example_learns_within_its_budget_and_saves_a_profile(run):
    example = Path(__file__).parents[2] / "examples" / "fit_memory.py"
    output = subprocess.check_output([sys.executable, example, "profile.json"], text=True)
    assert float(re.search(r"Accuracy (\S+)%", output)[1]) > 60
    assert "CF_" in output
    assert re.search("schedule: (.*)", run("plan profile.json --budget 3MB"))[1] in output

    # Measured times sway the plan's shape, so that is checked with even ones.
    profile = json.loads(Path("profile.json").read_text())
    even = {name: [1] * len(profile[name]) for name in ("ftime", "btime")}
    Path("even.json").write_text(json.dumps(profile | even))
    assert "Fn_" in run("plan even.json --budget 3MB")
