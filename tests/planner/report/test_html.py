import json
import re
from html.parser import HTMLParser

import pytest

from planner.inputs.loading import complete, gather
from planner.optimize.result import Candidate, SearchResult
from planner.questions.sizing import Goal, Point, Sizing
from planner.report.page.html import write_report
from planner.scenarios import priced
from searchspaces.space import Space

HOSTILE = "</script></title><img src=x onerror=alert(1)> $body & <b>x</b>"
PLAN = {
    "model": {"layers": 8, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32768},
    "cluster": {"device": "a100", "gpus": 8},
    "job": {"seq_len": 2048, "global_batch": 16},
    "strategy": {"pp": 4},
}


class Page(HTMLParser):
    """The page's tags, its visible text and its charts' data."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.figures = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        name, attributes = self.tags[-1] if self.tags else ("", {})
        if attributes.get("id") == "figures":
            self.figures = self.figures or json.loads(data)
        elif name not in ("script", "style"):
            self.text += data + "\n"


@pytest.fixture
def plan_file(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    return tmp_path / "plan.json"


@pytest.fixture
def report(cli, plan_file, tmp_path):
    def write(*flags):
        done = cli("report", plan_file, "-o", tmp_path / "report.html", "--json", *flags)
        assert done.json() == {"output": str(tmp_path / "report.html")}
        return Page(tmp_path / "report.html")

    return write


@pytest.mark.parametrize(
    "flags", [[], ["--pp", 1, "--grad-dtype", "bf16"], ["--schedule", "zbv", "--vpp", 2], ["--recompute-layers", 1]]
)
def test_the_charts_show_the_estimate(report, cli, plan_file, flags):
    figures = report(*flags).figures
    predicted = cli("estimate", plan_file, "--json", *flags).json()["predicted"]
    *passes, tail = figures["schedule"]["data"]
    assert tail["base"] + max(tail["x"]) == pytest.approx(predicted["step_time_s"], rel=0.005)
    assert max(base + x for bars in passes for base, x in zip(bars["base"], bars["x"], strict=True)) == pytest.approx(
        tail["base"]
    )
    *parts, totals = figures["memory-by-rank"]["data"]
    assert totals["text"] == [f"{rank['needed_gib']:.1f}" for rank in predicted["memory_by_rank"]]
    stacks = list(map(sum, zip(*(part["y"] for part in parts), strict=True)))
    assert stacks == pytest.approx([rank["needed_gib"] + rank["margin_gib"] for rank in predicted["memory_by_rank"]])
    highest = max(max(line["y"]) for line in figures["memory-over-time"]["data"])
    assert highest == pytest.approx(max(rank["needed_gib"] for rank in predicted["memory_by_rank"]), abs=1e-3)
    assert figures["memory-over-time"]["layout"]["shapes"][0]["y0"] == predicted["capacity_gib"]
    assert sum(sum(bars["x"]) for bars in figures["time-by-cause"]["data"]) == pytest.approx(predicted["step_time_s"])


@pytest.mark.parametrize(
    "flags", [["--model", "llama3-8b", "--micro-batch", 8, "--global-batch", 64], ["--margin", 78]]
)
def test_a_plan_that_does_not_fit_leads_with_the_terminal_s_verdict_and_remedies(report, cli, plan_file, flags):
    page = report(*flags)
    terminal = cli("estimate", plan_file, *flags).out
    (verdict,) = re.findall(r"(?m)^Does not fit: .*", terminal)
    (memory_line,) = re.findall(r"Memory +(does not fit: .*)", terminal)
    assert page.text.index(verdict) < page.text.index("One training step")
    assert memory_line in page.text and "torchrun" not in page.text
    advice = cli("estimate", plan_file, "--json", *flags).json()["advice"]
    assert all(" ".join(suggestion["flags"]) in page.text for suggestion in advice["suggestions"])
    chart = page.figures["memory-over-time"]
    highest = max(max(line["y"]) for line in chart["data"])
    assert highest - chart["layout"]["shapes"][0]["y0"] == pytest.approx(advice["over_gib"], abs=1e-3)


def test_the_page_says_when_offloading_overfills_a_node(report):
    # 170 million parameters, each with a master weight and two moments, are 1.9 GiB.
    page = report("--optimizer-offload", "--host-memory-gib", 1)
    assert "does not fit: a node has 1 GiB" in page.text


def test_the_page_words_things_as_a_user_would(report):
    text = report("--framework", "generic", "--pp", 1, "--zero", 3, "--micro-batch", 2).text
    assert "once a step" in text and "ZeRO-3 (FSDP)" in text and "and any." not in text
    assert "of the 16-bit peak" in report("--device", "h100", "--precision", "fp8").text


def test_plotly_accepts_every_figure_and_each_has_its_place(report):
    from plotly.graph_objects import Figure

    page = report()
    assert len([Figure(figure) for figure in page.figures.values()]) == 4
    assert set(page.figures) <= {attributes.get("id") for _, attributes in page.tags}


def test_it_loads_nothing_from_elsewhere(report):
    links = [attributes[key] for _, attributes in report().tags for key in ("src", "href") if key in attributes]
    assert links == ["data:,"]


def test_it_shows_the_launch_command_or_why_there_is_none(report):
    assert re.search(r"--pipeline-model-parallel-size 4\b", report().text)
    refused = report("--schedule", "zb-h1").text
    assert "There is no launch command" in refused and "megatron would refuse this" in refused


def test_a_user_s_names_stay_text(report, plan_file):
    plan_file.write_text(json.dumps(PLAN | {"model": PLAN["model"] | {"name": HOSTILE}, "notes": [HOSTILE]}))
    page = report()
    assert f"Training plan for {HOSTILE}" in page.text
    assert not {"img", "b"} & {name for name, _ in page.tags}


def test_a_long_step_is_drawn_shorter_with_a_notice(report):
    page = report("--global-batch", 2_000_000)
    drawn = sum(len(bars["x"]) for bars in page.figures["schedule"]["data"][:-1]) // (2 * 4)
    assert f"The real step has 1,000,000 micro-batches; this shows one with {drawn:,}." in page.text


def test_bad_input_leaves_files_as_they_were(cli, plan_file, tmp_path):
    (tmp_path / "old.html").write_text("old")
    assert cli("report", plan_file, "-o", tmp_path / "old.html", "--tp", 3).status == 2
    assert "is also an input" in cli("report", plan_file, "-o", plan_file).err
    assert "cannot write" in cli("report", plan_file, "-o", tmp_path / "absent" / "report.html").err
    assert ((tmp_path / "old.html").read_text(), json.loads(plan_file.read_text())) == ("old", PLAN)


def test_a_search_s_candidates_say_why_they_lost(tmp_path):
    best, slower, given = (
        priced(complete(gather(PLAN, flags))) for flags in ({}, {"recompute_layers": "all"}, {"schedule": "zb-h1"})
    )
    best_s = best.predicted.step_time_s
    slower_s = slower.predicted.step_time_s
    candidates = (
        Candidate(best.strategy, best_s, 9.0, best_s, "best"),
        Candidate(slower.strategy, slower_s, 8.0, best_s, "slower"),
        Candidate(best.strategy.replace(zero=0), None, None, 1.25 * best_s, "ruled out"),
        Candidate(best.strategy.replace(zero=2), None, None, 0.996 * best_s, "ruled out"),
        Candidate(best.strategy.replace(micro_batch=2), None, None, None, "too large"),
    )
    result = SearchResult(best, (), 0.0042, 1234, Space(), candidates, "time limit", given)
    write_report(tmp_path / "report.html", best, result=result)
    page = Page(tmp_path / "report.html")
    (terms,) = re.findall(rf"{slower_s / best_s - 1:.1%} slower: (recompute \+.*)", page.text)
    assert sum(map(float, re.findall(r"([+-][\d.]+) s", terms))) == pytest.approx(slower_s - best_s, rel=0.02)
    for text in (
        "none of 1,234 possible layouts is more than 0.5% faster",
        "stopped early (time limit)",
        "Ruled out: at least 25.0% slower",
        "Not worked out; may be up to 0.4% faster",
        "No split of its layers fits",
        "megatron would refuse it",
    ):
        assert text in page.text
    times = {trace["name"]: trace["y"] for trace in page.figures["candidates"]["data"]}
    assert times == {"Others": [slower_s], "Your input": [given.predicted.step_time_s], "Recommended": [best_s]}


@pytest.mark.parametrize(
    ("deadline", "shown", "verdict"),
    [(None, 20, "faster, but it costs more"), (15, 10, "but misses the deadline"), (5, 10, "None meets the deadline")],
)
def test_a_sizing_shows_its_front(tmp_path, deadline, shown, verdict):
    plan = priced(complete(gather(PLAN, {})))
    points = (
        Point("a100", 8, 16, "fits", plan, days=20, cost=100, on_front=True),
        Point("h100", 16, 16, "fits", plan, days=10, cost=150, on_front=True),
        Point(HOSTILE, 16, 16, "fits", plan, days=12, cost=200),
        Point("a100", 1, 16, "too large", over_gib=3.5),
        Point("a100", 7, 16, "illegal", reason="7 is odd"),
    )
    sizing = Sizing(points, Goal(tokens=2e12, deadline_days=deadline))
    write_report(tmp_path / "report.html", plan, sizing=sizing)
    page = Page(tmp_path / "report.html")
    for text in (verdict, HOSTILE, "2T tokens", "cost by 16 x h100", "3.5 GiB a device over", "7 is odd"):
        assert text in page.text
    front, beaten, chosen = page.figures["sizing"]["data"]
    assert (front["x"], front["y"], beaten["x"], chosen["x"]) == ([10, 20], [150, 100], [12], [shown])
    assert "<img" not in beaten["hovertext"][0]  # plotly would read it as a tag
