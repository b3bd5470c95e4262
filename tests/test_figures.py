"""The figures in the docs are those of the stored results."""

import pytest

from tools import chart, report, results, tables

STORED = results.by_case(results.read(results.STORED))


def record(case, gpu="NVIDIA H200", figure="time", **times):
    contenders = {who: {figure: time} for who, time in times.items()}
    return {"case": case, "gpu": gpu, "torch": "2.11.0", "contenders": contenders}


def part(name, *records):
    return tables.rendered(results.by_case(records))[name].splitlines()


def test_the_docs_agree_with_the_stored_results():
    """`make figures` mends a failure."""
    parts, pages = tables.rendered(STORED), [page.read_text() for page in report.PAGES]
    assert sorted(marked[2] for page in pages for marked in report.MARKED.finditer(page)) == sorted(parts)
    assert [report.filled(page, parts) for page in pages] == pages
    assert chart.digest(STORED).encode() in report.CHART.read_bytes()


def test_each_kind_of_gpu_has_a_table_of_its_own():
    one = record("indexer/4096x4096x64", inductor=9937.4, fusion=27.71)
    other = record("indexer/512x16384x64", "NVIDIA H100 80GB HBM3", fusion=2.0)
    assert part("indexers", one, other) == [
        "|µs on H200|fusion|Inductor|",
        "|-|-:|-:|",
        "|`indexer/4096x4096x64`|27.7|9937|",
        "",
        "|µs on H100|fusion|",
        "|-|-:|",
        "|`indexer/512x16384x64`|2|",
    ]


@pytest.mark.parametrize(
    ("found", "cells"),
    [
        (
            record("generate/qwen3-moe/32", figure="clock", fusion=2000, inductor=8000),
            ["tokens/s", "16000", "4000 (4.00×)", "4000 (4.00×): Inductor"],
        ),
        (
            record("model/qwen3/training", figure="clock", fusion=2000, inductor=3000, Liger=1500),
            ["ms", "2", "3 (1.50×)", "1.5 (0.75×): Liger"],
        ),
        (
            record("model/qwen3/training", fusion=2000, inductor=3000),
            ["ms of GPU time", "2", "3 (1.50×)", ""],
        ),
    ],
)
def test_the_headline_says_what_it_compares_and_names_the_best_other_only_if_peers_ran(found, cells):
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
