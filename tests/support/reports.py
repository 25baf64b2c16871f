"""Writes a report, and reads its page."""

import base64
import csv
import html
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import clefkit

CT, XRAY, LIVER, RARE = "C0040405", "C1306645", "C0023884", "C0000009"


def report(*runs, **options):
    return clefkit.report(runs, out="report.html", resamples=99, **options)


def section(name):
    page = Path("report.html").read_text(encoding="utf-8")
    return re.search(rf'<(section|aside) id="{name}">.*?</\1>', page, re.DOTALL)[0]


def text(fragment):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", fragment)).split())


def cells(name):
    lines = re.findall("<tr>(.*?)</tr>", section(name), re.DOTALL)
    return [[text(cell) for cell in re.findall("<t[hd].*?</t[hd]>", line)] for line in lines]


def chart_labels(name):
    charts = re.findall(r"svg\+xml;base64,([^\"]+)", section(name))
    roots = [ElementTree.fromstring(base64.b64decode(chart)) for chart in charts]
    return [{one.text for one in root.findall(".//{*}text")} for root in roots]


def table(path, header, labels, prefix="im"):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        numbered = ((f"{prefix}_{at}", label) for at, label in enumerate(labels))
        csv.writer(file).writerows([("ID", header), *numbered])
    return path


def browsed():
    return json.loads(re.search('"application/json">(.*?)</script>', section("predictions"))[1])
