"""The service in this process, with real threads, files and sockets."""

import csv
import dataclasses
import json
import math
import re
import shutil
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest

from stainline.benchmarks.receivers import read_oru, read_webhook
from stainline.benchmarks.service.process import wait_until
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inference.pooling import Bag, TileScores
from stainline.engine.results.decision import Rule
from stainline.engine.results.result import SlideResult, compute_probabilities
from stainline.service import queue, quiet_time, server, views
from stainline.service.core import Service
from stainline.service.database import Database, open_database
from stainline.service.delivery.routing import DeliveryRouter
from stainline.service.file_signatures import SlideFiles
from stainline.service.pages.rendering import Navigation
from stainline.service.pages.worklist import render_worklist
from stainline.service.result_store import refresh_details
from stainline.service.settings import ServiceSettings
from stainline.service.slide_rows import load_slides

PATTERN = r"([Ss]\d+)_.*"
_UNKNOWN_LAYOUT = SimpleNamespace(origins_px=None, origins_um=None, files=None)
RULES = {
    "isMSIH": Rule(
        "MSIH", 0.5, "training", "a test", ("MSIH", "nonMSIH"), "MSS-AI", "Leeds", "bench 2"
    )
}


class ScorerSpy:
    """Wraps a shared scorer, which it never closes, and records the names of scored sources.

    `score_hook` is called with each source first. If it returns a result, that result is used.
    """

    def __init__(self, scorer):
        self.info, self._scorer, self.scored_names = scorer.info, scorer, []
        self.score_hook = lambda source: None

    def score(self, source, progress=None):
        self.scored_names.append(source.name)
        return self.score_hook(source) or self._scorer.score(source)

    def override_config(self, **options):
        config = self.info.config.apply_options(**options)
        self.info = dataclasses.replace(self.info, config=config)

    def close(self):
        pass


@contextmanager
def serve_http(service, port=0):
    """Yield a client of an HTTP server for `service`."""
    http_server = server.HttpServer(service)
    settings = dataclasses.replace(service.settings, port=port)
    with server.create_listening_socket(settings) as listener, ExitStack() as stack:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, http_server, "should_exit", True)
        yield stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=120))


class ServiceHarness:
    """A watched directory and an output directory, with methods to run and inspect a service."""

    def __init__(self, directory, scorer):
        self.watch_directory, self.output_directory = directory / "scanner", directory / "out"
        self.spy = ScorerSpy(scorer)
        self.watch_directory.mkdir()

    def build_settings(self, **overrides):
        return ServiceSettings(
            **{
                "output_directory": self.output_directory,
                "watch_directories": (self.watch_directory,),
                "settle_s": 0.05,
            }
            | overrides
        )

    @contextmanager
    def open_idle(self, **overrides):
        """Yield a service whose threads are not started, and its database."""
        with open_database(self.output_directory) as database:
            service = Service(self.build_settings(**overrides), self.spy, database)
            service.settings.upload_directory.mkdir(exist_ok=True)
            yield service, database

    @contextmanager
    def run_service(self, *, scorer=None, **overrides):
        """Yield a running service without HTTP. `scorer` replaces the spy."""
        with open_database(self.output_directory) as database:
            service = Service(self.build_settings(**overrides), scorer or self.spy, database)
            with service.run_threads():
                yield service

    @contextmanager
    def run_http_server(self, **overrides):
        with self.run_service(**overrides) as service, serve_http(service) as client:
            yield client

    def copy_slide(self, file, name):
        """Copy atomically, because a slow copy on a loaded machine could exceed `settle_s`."""
        (self.watch_directory / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(file, self.watch_directory.with_name("copy")).replace(
            self.watch_directory / name
        )

    def execute_sql(self, query, *values):
        with closing(Database(self.output_directory)) as database:
            return list(map(tuple, database.fetch_rows(query, *values)))

    def get_slides(self):
        with closing(Database(self.output_directory)) as database:
            rows = load_slides(database, "1 ORDER BY id")
        return {row.label: views.build_slide_view(row) for row in rows}

    def wait_for_state(self, name, state="scored", *, result_count=None):
        def get_matching_slide():
            slide = self.get_slides().get(name)
            has_count = slide and result_count in (None, len(slide.results))
            return slide if has_count and slide.state == state else None

        return self.wait_until(get_matching_slide)

    def read_rows(self):
        with (self.output_directory / "slides.csv").open(newline="", encoding="utf-8") as file:
            return {row["slide"]: row for row in csv.DictReader(file)}

    def wait_until(self, condition):
        return wait_until(condition, timeout_s=120, poll_interval_s=0.01)


def score_text_file(source):
    """Replace the model. The file starts with a score or a reason code, or `mpp` is the score."""
    text = source.path.read_text().split()[0]
    if text == ReasonCode.MISSING_RESOLUTION and source.mpp:
        text = str(source.mpp)
    if text == ReasonCode.MISSING_RESOLUTION:
        return SlideResult.from_failure(source.name, "no mpp", ReasonCode(text))
    if text in {*ReasonCode}:
        result = SlideResult(source.name, "not-assessable")
        return result.mark_not_assessable(ReasonCode(text), "a cause")
    bags = {"isMSIH": Bag([0.0], [[math.log(float(text)), math.log(1 - float(text))]])}
    return SlideResult(
        source.name,
        "scored",
        reason_codes=(ReasonCode.QC_OFF,),
        probabilities=compute_probabilities(RULES, bags),
        rules=RULES,
        scanner_model="GT450",
        bags=bags,
        tiles=1,
        features=SimpleNamespace(values=[0], layout=_UNKNOWN_LAYOUT),
        tile_scores={"isMSIH": TileScores(np.ones(1), np.full(1, float(text)))},
    )


class Stepper:
    """Runs the steps of the service's threads in the test's thread, on a simulated clock.

    It opens no socket: each channel appends to `messages`.
    """

    def __init__(self, harness):
        self.harness, self.now, self._stack, self._write_count = harness, 0.0, ExitStack(), 0
        self.messages, self.is_delivering = {"webhook": [], "mllp": []}, True
        harness.spy.score_hook = score_text_file

    def start_service(self, *, accession=PATTERN, has_channels=True, routing=None, **overrides):
        """Start or restart the service, without the steps of a clean shutdown."""
        self.close()
        channels = {"webhook": "http://127.0.0.1:1/", "mllp": "127.0.0.1:1" if accession else ""}
        delivery = DeliveryRouter(
            accession=accession, **(channels if has_channels else {}), **routing or {}
        )
        service_context = self.harness.open_idle(delivery=delivery, **{"settle_s": 0} | overrides)
        self.service, self.database = self._stack.enter_context(service_context)
        self.database.execute("PRAGMA synchronous = OFF")
        for sender in self.service.senders:
            name = sender.channel.name
            sender.channel = SimpleNamespace(
                name=name, send_message=partial(self._receive_message, name)
            )
        self.service.recover()
        self.publish_outputs()

    def serve_http(self, port=0):
        return serve_http(self.service, port)

    def _receive_message(self, channel_name, message_id, body, timeout_s):
        message = read_oru(body.decode()) if channel_name == "mllp" else read_webhook(body, {})
        self.messages[channel_name].append(message)

    def close(self):
        self._stack.close()

    def write_slide(self, name, value):
        self._write_count += 1  # The size changes, whatever the resolution of file times.
        path = self.harness.watch_directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{value} {'x' * self._write_count}")
        return path

    def poll_directories(self):
        self.service.watcher.poll(self.database)
        self.publish_outputs()

    def score_slides(self):
        self.poll_directories()
        self.service.queue.enqueue_stable_slides(self.database)
        while job := queue.claim_job(self.database):
            self.service.processor.process_job(self.database, job)
            self.publish_outputs()

    def resubmit_slide(self, path):
        """Submit `path` as `POST /slides` does with `again`."""
        options = {"urgent": False, "rescore": True, "has_tumour": None}
        self.service.queue.submit_slide(self.database, SlideFiles.from_path(path), **options)

    def advance_clock(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + 50)
            self.poll_directories()

    def finish_case(self, **values):
        """Write `<name>.svs` for each keyword, score them, and wait for the default timeout."""
        for name, value in values.items():
            self.write_slide(f"{name}.svs", value)
        self.score_slides()
        self.advance_clock(600)

    def publish_outputs(self):
        observation = self.service.watcher.observation
        self.service.tracker.close_quiet_cases(self.database, observation)
        refresh_details(self.database, self.harness.output_directory)
        for sender in self.service.senders if self.is_delivering else ():
            while message := sender.fetch_due_message(self.database):
                assert sender.send_message(self.database, message) == 0

    def list_sent_calls(self, channel):
        return [message.calls.get("isMSIH") for message in self.messages[channel]]

    def find_rule_outs(self):
        """Return the outputs that show a rule-out now. A receiver keeps the last message."""
        self.service.tables.refresh_files(self.database)
        webhook = {json.loads(m.body)["slide"]: m.body for m in self.messages["webhook"]}
        hl7 = {m.accession.upper(): m.body for m in self.messages["mllp"]}
        outputs = {
            "api": self.harness.get_slides(),
            "results": self.harness.execute_sql("SELECT result FROM results"),
            "details": [
                path.read_text()
                for path in self.harness.output_directory.glob("results/*/*/result.json")
            ],
            "table": [path.read_text() for path in self.harness.output_directory.glob("*.csv")],
            "worklist": render_worklist(self.service, self.database, Navigation()),
            "webhook": webhook,
            "mllp": hl7,
        }
        # `rule_out` in a stored rule is the text of a rule-out, not a call.
        pattern = re.compile(r'(?<!"rule_out":")(?<!"rule_out": ")MSS-AI')
        return {name for name, output in outputs.items() if pattern.search(str(output))}


@pytest.fixture
def harness(tmp_path, scorer):
    return ServiceHarness(tmp_path, scorer)


@pytest.fixture
def stepper(harness, monkeypatch):
    stepper = Stepper(harness)
    monkeypatch.setattr(quiet_time, "read_clock", lambda: stepper.now)
    with closing(stepper):
        yield stepper


@pytest.fixture(scope="session")
def scans(tmp_path_factory, scene):
    """Two slides of one tile, whose scores differ."""
    directory = tmp_path_factory.mktemp("scans")
    return [
        write_slide(directory / f"{n}.svs", pixels, mpp=0.499, grid_size=(1, 1))
        for n, pixels in enumerate((scene, scene[::-1, ::-1].copy()))
    ]
