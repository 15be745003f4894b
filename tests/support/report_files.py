"""Helpers that build simulated results, and read the text and the files of a report."""

import csv
from html.parser import HTMLParser

from rlwire.analysis.summary import format_summary


class ParsedPage(HTMLParser):
    """The tags, attributes and text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.attributes = []
        self.texts = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data.strip())


def make_runs(*scores):
    """Return a run with one episode for each score, as `SimulatedResults.add` takes it."""
    return [[float(score)] for score in scores]


def update_last_component(simulated, role, **changes):
    """Change the "agent" or the "environment" of the configuration that was added last."""
    config = simulated.configs[-1]
    component = getattr(config, role).model_copy(update=changes)
    simulated.configs[-1] = config.model_copy(update={role: component})
    return simulated


def format_flat_summary(results):
    """Return the summary with each sequence of whitespace replaced by one space."""
    return " ".join(format_summary(results).split())


def read_report_text(report, file_name):
    return report.page.with_name(file_name).read_text("utf-8")


def read_report_csv(report, file_name="ranking.csv"):
    return read_csv_rows(report.page.with_name(file_name))


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
