"""The figures in the docs are those of the stored results."""

import pytest

from tools import chart, report, results, tables

STORED = results.by_case(results.read(results.STORED))


def record(case, gpu="NVIDIA H200", **times):
    contenders = {who: {"time": time} for who, time in times.items()}
    return {"case": case, "gpu": gpu, "torch": "2.11.0", "code": "0", "contenders": contenders}


def model(case, **clocks):
    contenders = {who: {"time": 1, "clock": clock, "mib": 1, "cold": 1} for who, clock in clocks.items()}
    return record(case) | {"contenders": contenders}


def part(name, *records):
    return tables.rendered(results.by_case(records))[name].splitlines()


def test_the_docs_agree_with_the_stored_results():
    """`make figures` mends a failure."""
    parts, pages = tables.rendered(STORED), [page.read_text() for page in report.PAGES]
    assert sorted(marked[2] for page in pages for marked in report.MARKED.finditer(page)) == sorted(parts)
    assert [report.filled(page, parts) for page in pages] == pages
    assert chart.digest(STORED).encode() in report.CHART.read_bytes()


def test_a_table_names_its_gpu_and_leaves_out_what_was_not_measured():
    one = record("indexer/4096x4096x64", "NVIDIA H100 80GB HBM3", inductor=9937.4, fusion=27.71)
    assert part("indexers", one) == [
        "|µs on H100|fusion|Inductor|",
        "|-|-:|-:|",
        "|`indexer/4096x4096x64`|27.7|9937|",
    ]


def test_a_run_on_another_kind_of_gpu_replaces_all_figures_or_none():
    names = tables.BLOCKS["indexers"]
    stored, run = ([record(name, gpu, fusion=1, inductor=2) for name in names] for gpu in ("H200", "H100"))
    assert {own["gpu"] for own in report.merged(stored, run).values()} == {"H100"}
    with pytest.raises(SystemExit, match=f"1 on H200, such as {names[0]}; 2 on H100"):
        report.merged(stored, run[1:])


@pytest.mark.parametrize(
    ("found", "cells"),
    [
        (
            model("generate/qwen3-moe/32", fusion=2000, inductor=8000),
            ["tokens/s", "16000", "4000 (4.00×)", "4000 (4.00×): Inductor"],
        ),
        (
            model("model/llama-1b/training", fusion=2000, inductor=3000, Liger=1500),
            ["ms", "2", "3 (1.50×)", "1.5 (0.75×): Liger"],
        ),
    ],
)
def test_the_headline_names_the_best_other_on_the_clock(found, cells):
    assert part("headline", found)[2].split("|")[2:-1] == cells


def test_only_a_sound_comparison_replaces_a_stored_one():
    names = tables.BLOCKS["indexers"]
    wrong = record(names[0], fusion=1, inductor=1)
    wrong["contenders"]["fusion"]["error"] = "off by 1"
    run = [wrong, record(names[1], fusion=1), record(names[2], fusion=1, inductor=1)]
    found = report.merged(
        [record(name, fusion=9) for name in names], [*run, run[2] | {"case": "of no table"}]
    )
    assert [results.figures(own)["fusion"] for own in found.values()] == [9, 9, 1]


@pytest.mark.parametrize(("peers", "is_taken"), [({}, False), ({"FLA": {"absent": "not installed"}}, True)])
def test_a_model_waits_for_all_its_contenders(peers, is_taken):
    """Otherwise an interrupted run would name a best other that is not the best."""
    run = record("model/qwen3.5/prefill", fusion=1, inductor=2)
    run["contenders"] |= peers
    assert bool(report.merged([], [run])) == is_taken
